#!/bin/sh
# Usage: share.sh DIR
# Fills the directory that the guest mounts: the packages, and a later version to upgrade to.
set -eu
build=$(dirname "$0")/../../packaging/deb/build.sh

"$build" "$1" >/dev/null
mv "$1"/vgpuctl_*.deb "$1/vgpuctl.deb"
mv "$1"/vgpuctl-mdevctl_*.deb "$1/vgpuctl-mdevctl.deb"
"$build" "$1" 999.0.0 >/dev/null
mv "$1"/vgpuctl_*.deb "$1/upgrade.deb"
rm "$1"/vgpuctl-mdevctl_*.deb
