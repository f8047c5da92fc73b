#!/bin/sh
# Usage: need.sh PACKAGE...
# Installs those of the Debian packages that are missing. With none missing, it needs no root.
set -eu

give_up() {
    echo "error: $1" >&2
    exit 1
}

command -v cargo >/dev/null || give_up "cargo is not on the PATH; install Rust first, with rustup"

if ! command -v dpkg-query >/dev/null || ! command -v apt-get >/dev/null; then
    # They may well be there under other names, so the build gets its chance.
    echo "warning: this is not Debian or Ubuntu; install what matches these packages yourself: $*" >&2
    exit 0
fi

for package; do
    shift
    dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null | grep -qx installed ||
        set -- "$@" "$package"
done
[ $# -gt 0 ] || exit 0

by_hand="as root, run: apt-get update && apt-get install $*"
sudo=
if [ "$(id -u)" -ne 0 ]; then
    command -v sudo >/dev/null || give_up "packages are missing and there is no sudo; $by_hand"
    sudo=sudo
fi

echo "installing $*" >&2
# One unreachable source fails the update, though the others may have all that is needed.
$sudo apt-get update -qq || echo "warning: some package lists could not be updated" >&2
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$@" ||
    give_up "could not install the missing packages; $by_hand"
