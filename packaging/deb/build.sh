#!/bin/sh
# Usage: build.sh OUTDIR [VERSION]
# Builds vgpuctl and vgpuctl-mdevctl, and prints their paths, one on a line.
set -eu

[ $# -eq 1 ] || [ $# -eq 2 ] || {
    echo "usage: $0 OUTDIR [VERSION]" >&2
    exit 2
}
mkdir -p -- "$1"
out=$(realpath -- "$1")
cd "$(dirname "$0")/../.."
scripts/need.sh dpkg-dev >&2

umask 022
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
packaging/stage.sh deb "$work/debian"
root=$work/debian/vgpuctl
binary=$root/usr/bin/vgpuctl
version=${2:-$("$binary" --version | cut -d ' ' -f 2)}
architecture=$(dpkg --print-architecture)

install -D -t "$root/DEBIAN" packaging/deb/postinst packaging/deb/prerm packaging/deb/postrm

# dpkg-shlibdeps insists on a source package around it.
: >"$work/debian/control"
libraries=$(cd "$work" && dpkg-shlibdeps -O "$root/usr/bin/vgpuctl")

# Usage: pack NAME ARCHITECTURE, with the rest of the control file on standard input.
pack() {
    tree=$work/debian/$1
    size=$(du -sk --apparent-size "$tree" | cut -f 1)
    install -d "$tree/DEBIAN"
    (cd "$tree" && find -- * -type f ! -path 'DEBIAN/*' -print0 | sort -z | xargs -0 md5sum >DEBIAN/md5sums)
    {
        echo "Package: $1"
        echo "Version: $version"
        echo "Architecture: $2"
        echo "Maintainer: ${DEBFULLNAME:-vgpuctl maintainers} <${DEBEMAIL:-root@localhost}>"
        echo "Installed-Size: $size"
        echo "Section: admin"
        echo "Priority: optional"
        cat
    } >"$tree/DEBIAN/control"
    package=$out/${1}_${version}_$2.deb
    dpkg-deb --root-owner-group -Zxz --build "$tree" "$package" >&2
    echo "$package"
}

# No dependency on a driver: one from NVIDIA's installer is unknown to dpkg. sriov-manage needs lspci.
pack vgpuctl "$architecture" <<EOF
Depends: ${libraries#shlibs:Depends=}, kmod, pciutils
Suggests: vgpuctl-mdevctl | mdevctl
Description: host agent that keeps GPUs cut into vGPUs and MIG instances
 vgpuctl enables SR-IOV virtual functions and creates MIG instances and vGPUs
 as a TOML file says. It restores them at boot, repairs drift, and never takes
 a device from a guest.
EOF

# The udev rule logs through systemd-cat.
pack vgpuctl-mdevctl all <<EOF
Depends: vgpuctl (= $version), systemd, udev
Provides: mdevctl (= $("$binary" mdevctl --version | cut -d ' ' -f 2))
Conflicts: mdevctl
Replaces: mdevctl
Description: vgpuctl's stand-in for mdevctl and lsmdev
 The commands that libvirt and scripts use to define, start, stop and list
 mediated devices. Unlike mdevctl's own, they do not stop a device that a guest
 has open, and one corrupt definition does not hide the others.
EOF
