#!/bin/sh
# Pin every dependency in constraints.txt, keeping the pins that are there. Delete a line to upgrade it.
set -eu
venv=$(mktemp -d)
trap 'rm -rf "$venv"' EXIT
trap 'exit 1' HUP INT TERM

"$1" -m venv "$venv"
"$venv/bin/pip" install --quiet --no-compile --constraint constraints.txt --editable '.[dev,nats,postgres,venues]'
{
    echo "# The versions that the tests run against. Written by: make constraints"
    "$venv/bin/pip" list --format freeze --exclude-editable --exclude pip --exclude setuptools
} >constraints.txt
