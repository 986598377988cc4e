"""Rehearsals of a halt: the checks that change nothing, and the live drill that halts and resumes."""
