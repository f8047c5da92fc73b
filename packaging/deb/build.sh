#!/bin/sh
# Usage: build.sh OUTDIR [VERSION]
# Builds the package, and prints its path. It runs on releases with this machine's glibc or a newer one.
set -eu

[ $# -eq 1 ] || [ $# -eq 2 ] || {
    echo "usage: $0 OUTDIR [VERSION]" >&2
    exit 2
}
mkdir -p -- "$1"
out=$(realpath -- "$1")
cd "$(dirname "$0")/../.."
scripts/need.sh gcc libc6-dev pkg-config libudev-dev dpkg-dev >&2
cargo build --locked --release >&2
binary=$(realpath "${CARGO_TARGET_DIR:-target}/release/vgpuctl")
version=${2:-$("$binary" --version | cut -d ' ' -f 2)}
architecture=$(dpkg --print-architecture)

umask 022
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/debian/vgpuctl
doc=$root/usr/share/doc/vgpuctl
install -D "$binary" "$root/usr/bin/vgpuctl"
install -D -m 644 -t "$root/lib/systemd/system" systemd/vgpuctl.service
install -D -m 644 -t "$doc" README.md packaging/deb/copyright
install -D -m 644 -t "$doc/docs" docs/*.md
install -D -m 644 -t "$doc/config" config/*.toml
install -d "$root/etc/vgpuctl/config.d"
"$binary" __generate "$root/usr/share"
gzip -9n "$root"/usr/share/man/man1/*

install -D -t "$root/DEBIAN" packaging/deb/postinst packaging/deb/prerm packaging/deb/postrm

# dpkg-shlibdeps insists on a source package around it.
: >"$work/debian/control"
libraries=$(cd "$work" && dpkg-shlibdeps -O "$root/usr/bin/vgpuctl")
size=$(du -sk --apparent-size "$root" | cut -f 1)

(cd "$root" && find lib usr -type f -print0 | sort -z | xargs -0 md5sum >DEBIAN/md5sums)
# No dependency on a driver: one from NVIDIA's installer is unknown to dpkg. sriov-manage needs lspci.
cat >"$root/DEBIAN/control" <<EOF
Package: vgpuctl
Version: $version
Architecture: $architecture
Maintainer: ${DEBFULLNAME:-vgpuctl maintainers} <${DEBEMAIL:-root@localhost}>
Installed-Size: $size
Depends: ${libraries#shlibs:Depends=}, kmod, pciutils
Suggests: mdevctl
Section: admin
Priority: optional
Description: host agent that keeps GPUs cut into vGPUs and MIG instances
 vgpuctl enables SR-IOV virtual functions and creates MIG instances and vGPUs
 as a TOML file says. It restores them at boot, repairs drift, and never takes
 a device from a guest.
EOF

package=$out/vgpuctl_${version}_$architecture.deb
dpkg-deb --root-owner-group -Zxz --build "$root" "$package" >&2
echo "$package"
