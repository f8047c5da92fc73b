#!/bin/sh
# Usage: mutants.sh [OPTION...]
# Runs cargo-mutants over the planner and the executor, and leaves the survivors in
# target/mutants.out/missed.txt. Each mutant is a build, so narrow it with the options of
# cargo-mutants, such as `--re plan/hold.rs`, `--in-diff FILE` or `--shard 0/8`.
set -eu
cd "$(dirname "$0")/.."

version=27.1.0
tool="$PWD/target/tmp/cargo-mutants-$version"
[ -x "$tool/bin/cargo-mutants" ] ||
    cargo install cargo-mutants --version "$version" --locked --debug --root "$tool"

# Most mutants fail many tests, and each backtrace is slow to print.
RUST_BACKTRACE=0 exec "$tool/bin/cargo-mutants" mutants "$@"
