#!/bin/sh
# Usage: stage.sh deb|rpm DIR
# Builds vgpuctl, and lays out each package's files in DIR/PACKAGE.
set -eu

case $1 in
deb) units=lib/systemd/system ;;
rpm) units=usr/lib/systemd/system ;;
*) echo "usage: $0 deb|rpm DIR" >&2 && exit 2 ;;
esac
mkdir -p -- "$2"
stage=$(realpath -- "$2")
cd "$(dirname "$0")/.."
scripts/need.sh gcc libc6-dev pkg-config libudev-dev binutils >&2
cargo build --locked --release >&2
binary=${CARGO_TARGET_DIR:-target}/release/vgpuctl
[ "${PORTABLE:-}" = no ] || packaging/check-symbols.sh "$binary"

umask 022
root=$stage/vgpuctl
doc=$root/usr/share/doc/vgpuctl
install -D "$binary" "$root/usr/bin/vgpuctl"
install -D -m 644 -t "$root/$units" systemd/vgpuctl.service systemd/vgpuctl-mps@.service systemd/vgpuctl-passthrough.service \
    systemd/vgpuctl-xgpu.service
install -D -t "$root/$units-generators" systemd/vgpuctl-generator
install -D -m 644 -t "$doc" README.md CHANGELOG.md console/dist/console-licences.txt
for dir in docs docs/guides docs/reference; do
    install -D -m 644 -t "$doc/$dir" "$dir"/*.md
done
install -D -m 644 -t "$doc/config" config/*.toml
install -D -m 644 -t "$doc/docs" docs/openapi.json docs/config.schema.json docs/console.png
install -D -m 644 -t "$root/usr/share/vgpuctl" systemd/network.conf packaging/prometheus/alerts.yml \
    docs/config.schema.json docs/partitions.proto
install -D -t "$root/usr/share/vgpuctl" packaging/pools/start-guest packaging/pools/detach-guests \
    packaging/pools/run-mps
install -d "$root/etc/vgpuctl/config.d"
ln -s vgpuctl "$root/usr/bin/xgpu-smi"
"$binary" share libraries "$root/usr/lib/vgpuctl"
"$binary" __generate "$root/usr/share"
gzip -9n "$root"/usr/share/man/man1/*

packaging/mdevctl/stage.sh "$binary" "$stage/vgpuctl-mdevctl"

for package in vgpuctl vgpuctl-mdevctl; do
    share=$stage/$package/usr/share
    if [ "$1" = deb ]; then
        install -D -m 644 -t "$share/doc/$package" packaging/deb/copyright
    else
        install -D -m 644 -t "$share/licenses/$package" LICENSE
        [ ! -d "$share/zsh" ] || mv "$share/zsh/vendor-completions" "$share/zsh/site-functions"
    fi
done
