#!/bin/sh
# Shows the main job on a simulated host. It needs no root and no GPU, and leaves that host in target/demo.
set -eu
checkout=$(cd "$(dirname "$0")/.." && pwd)
cd "$checkout"

echo "Building vgpuctl. The first build takes a few minutes." >&2
cargo build --locked
target=$(cd "${CARGO_TARGET_DIR:-target}" && pwd)
PATH=$target/debug:$PATH

rm -rf "$target/demo"
mkdir "$target/demo"
cd "$target/demo"

comment() {
    printf '\n# %s\n' "$*"
}

# Usage: expect STATUS COMMAND...
expect() {
    wanted=$1
    shift
    printf '$ %s\n' "$*"
    status=0
    "$@" || status=$?
    if [ "$status" -ne "$wanted" ]; then
        echo "error: the demo expected exit status $wanted, and got $status" >&2
        exit 1
    fi
    [ "$status" -eq 0 ] || echo "(exit status $status)"
}

config=lab/etc/vgpuctl/config.toml

comment "A simulated host with two A100s, and the reference layout as its config."
expect 0 vgpuctl --sim lab sim init
cp "$checkout/config/reference.toml" "$config"
expect 0 cat "$config"

comment "See what would be done, and do it."
expect 0 vgpuctl --sim lab plan
expect 0 vgpuctl --sim lab apply

comment "A guest starts on a vGPU of the time-sliced GPU."
expect 0 vgpuctl --sim lab sim start-guest render-1 --vgpu 0000:65:00.4

comment "A change that needs its device is refused."
expect 0 sed -i s/nvidia-697/nvidia-694/ "$config"
expect 3 vgpuctl --sim lab apply

comment "Take the change back, and reboot. The same vGPUs return, so the guest starts again."
expect 0 sed -i s/nvidia-694/nvidia-697/ "$config"
expect 0 vgpuctl --sim lab sim reboot
expect 0 vgpuctl --sim lab apply
expect 0 vgpuctl --sim lab sim start-guest render-1
expect 0 vgpuctl --sim lab status --check

comment "What Nova will report, and the part of nova.conf that makes it so."
expect 0 vgpuctl --sim lab inventory
expect 0 vgpuctl --sim lab nova config

comment "The simulated host stays. To open the web console on it, run these, and follow the link:"
cat <<END
cd '$target/demo'
../debug/vgpuctl --sim lab daemon 2>daemon.log & sleep 2
../debug/vgpuctl --sim lab console
END
comment "Ctrl-C ends the console, and \`kill \$!\` then ends the daemon."
