#!/bin/sh
# Usage: prepare.sh DIR
# Makes a Python environment in DIR for each Nova release, unless it is there already.
set -eu
here=$(dirname "$0")

for release in 28 34; do
    wanted=$here/requirements-$release.txt
    environment=$1/$release
    ! cmp -s "$wanted" "$environment/installed.txt" || continue
    echo "installing Nova $release in $environment" >&2
    python3 -m venv --clear "$environment"
    "$environment/bin/pip" install --quiet --disable-pip-version-check --no-deps --requirement "$wanted"
    cp "$wanted" "$environment/installed.txt"
done
