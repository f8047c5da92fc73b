#!/bin/sh
# Usage: mutants.sh [OPTION...]
# Tests the mutants that cargo-mutants makes of the planner and the executor, and lists those that survive.
# The options are its own, such as `--re plan/hold.rs`.
set -eu
cd "$(dirname "$0")/.."
scripts/need.sh gcc libc6-dev pkg-config libudev-dev git python3 util-linux

version=27.1.0
tool="$PWD/target/tmp/cargo-mutants-$version"
[ -x "$tool/bin/cargo-mutants" ] ||
    cargo install cargo-mutants --version "$version" --locked --debug --root "$tool"

copy=target/mutants
rm -rf "$copy"
mkdir -p "$copy"
git ls-files -z | xargs -0 cp --parents -t "$copy"
"$tool/bin/cargo-mutants" mutants --list --json "$@" >"$copy/mutants.json"
export CARGO_TARGET_DIR="$PWD/target"
cd "$copy"
exec python3 scripts/mutants.py mutants.json
