#!/bin/sh
# Usage: mutants.sh [OPTION...]
# Tests the mutants that cargo-mutants makes of the planner and the executor, and lists those that survive.
# The options are its own, such as `--re plan/restore.rs`.
set -eu
cd "$(dirname "$0")/.."
scripts/need.sh gcc libc6-dev pkg-config libudev-dev

version=27.1.0
tool="$PWD/target/tmp/cargo-mutants-$version"
[ -x "$tool/bin/cargo-mutants" ] ||
    cargo install cargo-mutants --version "$version" --locked --debug --root "$tool"

exec "$tool/bin/cargo-mutants" mutants --workspace --output target "$@"
