#!/bin/sh
# Usage: stage.sh BINARY ROOT
# Lays out under ROOT all the files of the package vgpuctl-mdevctl, for any package format.
set -eu
binary=$1
root=$2
umask 022

# Debian has them in bin; mdevctl's own udev rule and the stackhpc.linux.vgpu role's units say sbin.
install -d "$root/usr/bin" "$root/usr/sbin"
for name in mdevctl lsmdev; do
    ln -s vgpuctl "$root/usr/bin/$name"
    ln -s ../bin/vgpuctl "$root/usr/sbin/$name"
done

# libvirt watches /etc/mdevctl.d only if it is there when libvirt starts.
for dir in etc/mdevctl.d usr/lib/mdevctl; do
    install -d "$root/$dir/scripts.d/callouts" "$root/$dir/scripts.d/notifiers"
done

# Not under mdevctl's name for it: where that is in /lib, dpkg would delete ours along with it.
install -D -m 644 -t "$root/usr/lib/udev/rules.d" "$(dirname "$0")/60-vgpuctl-mdevctl.rules"

"$binary" __generate --mdevctl "$root/usr/share"
gzip -9n "$root"/usr/share/man/man8/*
