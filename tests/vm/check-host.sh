#!/bin/sh
# Fails, and says why, on a machine that cannot build the guest.
set -eu

cannot() {
    echo "error: the VM tests need $1" >&2
    exit 1
}

[ "$(uname -sm)" = "Linux x86_64" ] || cannot "Linux on x86-64, and this is $(uname -sm)"
# shellcheck disable=SC1091
. /etc/os-release
if [ "$ID" != debian ] || [ "${VERSION_ID:-}" != 12 ]; then
    cannot "Debian 12, from whose package sources the guest is made, and this is $PRETTY_NAME"
fi
if [ "$(id -u)" -ne 0 ] && ! { grep -qs "^$(id -un):" /etc/subuid && unshare --user true; }; then
    cannot "root, or user namespaces and a line in /etc/subuid, to make the guest's disk"
fi
