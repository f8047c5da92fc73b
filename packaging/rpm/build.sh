#!/bin/sh
# Usage: build.sh OUTDIR [VERSION]
# Builds the packages, and prints their paths.
set -eu

[ $# -eq 1 ] || [ $# -eq 2 ] || {
    echo "usage: $0 OUTDIR [VERSION]" >&2
    exit 2
}
mkdir -p -- "$1"
out=$(realpath -- "$1")
cd "$(dirname "$0")/../.."
scripts/need.sh rpm >&2

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
packaging/stage.sh rpm "$work/stage"
binary=$work/stage/vgpuctl/usr/bin/vgpuctl
version=${2:-$("$binary" --version | cut -d ' ' -f 2)}
mdevctl_version=$("$binary" mdevctl --version | cut -d ' ' -f 2)

rpmbuild -bb --quiet --nodeps --define "_topdir $work" --define "_dbpath $work/db" --define "_tmppath $work" \
    --define "stage $work/stage" --define "vgpuctl_version $version" \
    --define "mdevctl_version $mdevctl_version" packaging/rpm/vgpuctl.spec >&2
for package in "$work"/RPMS/*/*.rpm; do
    mv "$package" "$out"
    echo "$out/$(basename "$package")"
done
