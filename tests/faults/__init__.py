"""The seeded fault campaign: `make faults`. docs/testing.md describes it."""
