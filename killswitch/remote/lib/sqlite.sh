# shellcheck shell=sh
# Runs a SQL script against a SQLite file, with the sqlite3 program or else with python3.
#
# Reads only its arguments. Sets nothing that another file reads.

# ks_sqlite PATH URI SQL SECONDS: emits `sqlite STATUS OUTPUT`. The first error ends the script, which rolls back.
# The SQL goes through a pipe, because anyone can read a command line. The URI's mode=rw creates no file.
# A script that was reported as unknown must not go on, and commit after a later resume.
ks_sqlite() {
    if [ ! -e "$1" ] && { [ -x "${1%/*}/" ] || [ ! -e "${1%/*}/" ]; }; then
        ks_emit sqlite 1 'no such file'
    elif ks_has sqlite3; then
        # -init: a ~/.sqliterc could change the output, or open another file.
        ks_sqlite_output=$(printf '%s' "$3" | ks_within "$4" sqlite3 -init /dev/null -batch -bail -list -noheader "$2" 2>&1)
        ks_emit sqlite "$?" "$ks_sqlite_output"
    elif ks_has python3; then
        ks_sqlite_output=$(printf '%s' "$3" | ks_sqlite_python "$2" "$4" 2>&1)
        ks_emit sqlite "$?" "$ks_sqlite_output"
    else
        ks_emit sqlite 1 'the server has neither sqlite3 nor python3; install one'
    fi
}

# -I: root must not import a sqlite3.py that lies in the current folder.
# The Python is indented with tabs, because leading spaces are stripped from what is sent.
ks_sqlite_python() {
    ks_within "$2" python3 -I -c '
import sys
try:
	import sqlite3
	db = sqlite3.connect(sys.argv[1], isolation_level=None, uri=True)
	statement = ""
	for line in sys.stdin.buffer:
		statement += line.decode("utf-8")
		if sqlite3.complete_statement(statement):
			for row in db.execute(statement):
				print(row[0])
			statement = ""
except Exception as error:
	sys.stdout.flush()
	sys.stdout.buffer.write(str(error).encode("utf-8"))
	sys.exit(1)
' "$1"
}
