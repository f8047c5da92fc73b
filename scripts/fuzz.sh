#!/bin/sh
# Usage: fuzz.sh [SECONDS] [TARGET]...
# Runs each fuzz target, or those named, for so many seconds of CPU time (600). It stops at the first finding.
set -eu
cd "$(dirname "$0")/.."

CARGO_FUZZ=0.13.2

seconds=600
case ${1-} in
'' | *[!0-9]*) ;;
*) seconds=$1 && shift ;;
esac
if [ $# -eq 0 ]; then
    for file in fuzz/targets/*.rs; do set -- "$@" "$(basename "$file" .rs)"; done
fi
for target; do
    [ -f "fuzz/targets/$target.rs" ] && continue
    echo "error: there is no fuzz target $target; they are the files in fuzz/targets" >&2
    exit 2
done

scripts/need.sh gcc g++ libc6-dev pkg-config libudev-dev procps
tools=$PWD/target/cargo-fuzz
if [ "$("$tools/bin/cargo-fuzz" --version 2>/dev/null)" != "cargo-fuzz $CARGO_FUZZ" ]; then
    cargo install --locked --debug --root "$tools" "cargo-fuzz@$CARGO_FUZZ"
fi
# Sanitizers need a nightly compiler, and no target reaches unsafe code of ours.
"$tools/bin/cargo-fuzz" build --sanitizer none --release --debug-assertions --codegen-units 16 --target-dir fuzz/target
binaries=fuzz/target/$(rustc -vV | sed -n 's/^host: //p')/release

# A target that dies leaves its files behind.
scratch=$(mktemp -d /dev/shm/vgpuctl-fuzz.XXXXXX)
fuzzer=
trap '[ -z "$fuzzer" ] || kill "$fuzzer" 2>/dev/null; wait; rm -rf "$scratch"' EXIT
trap 'exit 130' INT TERM

for target; do
    case $target in
    config) shared=config bytes=4096 ;;
    stored_state) shared=tests/engine/version-1 bytes=65536 ;;
    *) shared='' bytes=4096 ;;
    esac
    mkdir -p "fuzz/corpus/$target" "fuzz/artifacts/$target"
    log=fuzz/artifacts/$target.log
    TMPDIR=$scratch MDEVCTL_LOG=error "$binaries/$target" -rss_limit_mb=512 -malloc_limit_mb=256 -timeout=20 \
        -max_len="$bytes" -dict="fuzz/dictionaries/$target.dict" -artifact_prefix="fuzz/artifacts/$target/" \
        -entropic_scale_per_exec_time=1 -print_final_stats=1 \
        "fuzz/corpus/$target" "fuzz/seeds/$target" ${shared:+"$shared"} >"$log" 2>&1 &
    fuzzer=$!
    # libFuzzer's own limit goes by the clock, and would do less on a busy machine. SIGUSR1 ends it in order.
    while sleep 1 && used=$(ps -o times= -p "$fuzzer"); do
        [ "$used" -lt "$seconds" ] || { kill -USR1 "$fuzzer" && break; }
    done
    status=0
    wait "$fuzzer" || status=$?
    fuzzer=
    if [ "$status" -ne 0 ]; then
        tail -n 40 "$log" >&2
        echo "error: $target has found something; to see it again, give that file to $binaries/$target" >&2
        exit 1
    fi
    runs=$(sed -n 's/^stat::number_of_executed_units: *//p' "$log")
    edges=$(sed -n 's/^#.* cov: \([0-9]*\) .*/\1/p' "$log" | tail -n 1)
    echo "$target: $runs inputs in $seconds s of CPU time, $edges edges, no finding"
done
