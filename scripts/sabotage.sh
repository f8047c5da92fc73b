#!/bin/sh
# Shows that the soak can fail: takes each safeguard out of a copy of the source, and requires that a promise breaks.
set -eu
cd "$(dirname "$0")/.."
scripts/need.sh gcc libc6-dev pkg-config libudev-dev git

CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-target}")
export CARGO_TARGET_DIR
copy=$CARGO_TARGET_DIR/sabotage
log=$CARGO_TARGET_DIR/sabotage.log

# Usage: without SAFEGUARD FILE SED_SCRIPT PROMISE
without() {
    rm -rf "$copy"
    mkdir -p "$copy"
    git ls-files -z | xargs -0 cp --parents -t "$copy"
    sed -i "$3" "$copy/$2"
    if cmp -s "$2" "$copy/$2"; then
        echo "error: $1 is no longer in $2 as this script knows it; update the script" >&2
        exit 1
    fi
    (cd "$copy" && cargo test --locked --workspace --test engine soak::the_promises_hold_whatever) >"$log" 2>&1 || true
    if ! found=$(grep "^broken after [0-9]* events: $4" "$log"); then
        tail -n 20 "$log" >&2
        echo "error: without $1, the soak did not report: $4" >&2
        exit 1
    fi
    echo "without $1: $found"
}

# The executor's guard still protects a running guest, so another promise may break first.
without "the planner's busy check" crates/core/src/model/usage.rs \
    's/^        self.is_running() || self.kind == DeviceUseState::Claimed && !ignore_stopped$/false/' ''
without "the executor's guard" crates/agent/src/reconcile/execute.rs \
    's/for group in &plan.guarded_groups {/for group in \&plan.guarded_groups[..0] {/' 'no busy device is disturbed'
without "the rollback" crates/agent/src/reconcile/execute.rs \
    '/executor.roll_back(goal);/d' 'a GPU changes as a whole or not at all'
without "the sync before a rename" crates/host/src/files.rs \
    '/disk::sync(&file, temporary)?;/d' 'files are replaced whole'
