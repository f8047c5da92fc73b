#!/bin/sh
# Usage: install-original.sh DIR
# Builds mdevctl 1.4 as DIR/bin/mdevctl, unless it is there already.
set -eu
mkdir -p "$1"

# Some test runners give each test a process of its own.
exec 9>"$1/lock"
flock 9
[ ! -x "$1/bin/mdevctl" ] || exit 0

# Its build insists on a program to make the man page with.
RST2MAN=true cargo install mdevctl --version 1.4.0 --locked --debug --quiet --root "$1" --target-dir "$1/build"
rm -r "$1/build"
