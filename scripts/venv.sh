#!/bin/sh
# Usage: venv.sh DIR REQUIREMENTS
# Makes a Python environment with exactly those packages, unless DIR is one already.
set -eu

! cmp -s "$2" "$1/installed.txt" || exit 0
echo "installing $2 in $1" >&2
python3 -m venv --clear "$1"
"$1/bin/pip" install --quiet --disable-pip-version-check --no-deps --requirement "$2"
cp "$2" "$1/installed.txt"
