#!/bin/sh
# Usage: prometheus.sh DIR
# Unpacks the distribution's Prometheus there. Installing it would start a server.
set -eu

[ ! -x "$1/usr/bin/promtool" ] || exit 0
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# With lists of its own, apt needs no root.
mkdir -p "$work/lists/partial" "$1"
apt() { apt-get -qq -o Dir::State::Lists="$work/lists" -o Dir::Cache="$work" -o APT::Sandbox::User="$(id -un)" "$@"; }
apt update || echo "warning: some package lists could not be updated" >&2
# Later releases have promtool in a package of its own.
(cd "$work" && apt download prometheus && { apt download promtool 2>/dev/null || true; })
for package in "$work"/*.deb; do dpkg-deb --extract "$package" "$1"; done
