#!/bin/sh
# Usage: enter.sh ROOT COMMAND...
# Runs a command as the root of a scratch directory. Of this machine it sees /dev alone.
set -eu
# shellcheck disable=SC2016
exec env -i PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin HOME=/root LANG=C.UTF-8 \
    unshare --map-root-user --mount sh -c 'mount --rbind /dev "$1/dev" && exec chroot "$@"' sh "$@"
