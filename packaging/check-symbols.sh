#!/bin/sh
# Usage: check-symbols.sh BINARY
# Fails if the binary asks for a library, or a symbol version, that RHEL 9 or Ubuntu 22.04 lacks.
set -eu

needs=$(LC_ALL=C readelf --wide --dynamic --version-info "$1")
lacking=$(printf '%s\n' "$needs" | sed -nE 's/.*\(NEEDED\).*\[(.*)\]$/\1/p; s/.* Name: ([^ ]+) +Flags:.*/\1/p' |
    while read -r need; do
        case $need in
        libc.so.6 | libm.so.6 | libgcc_s.so.1 | libudev.so.1 | ld-linux*) continue ;;
        # glibc before 2.34 has these apart, and later ones keep the names.
        libdl.so.2 | libpthread.so.0 | librt.so.1 | libutil.so.1) continue ;;
        GLIBC_[0-9]*) newest=GLIBC_2.34 ;;
        LIBUDEV_[0-9]*) newest=LIBUDEV_247 ;;
        GCC_[0-9]*) newest=GCC_7.0.0 ;;
        *) echo "$need" && continue ;;
        esac
        printf '%s\n' "$need" "$newest" | sort --version-sort --check=quiet || echo "$need"
    done | sort -u | paste -sd ' ')

[ -n "$lacking" ] || exit 0
cat >&2 <<END
error: $1 needs $lacking, so it would not run on every host with glibc 2.34
  help: build on Debian 12 or Ubuntu 22.04; or, for hosts as new as this one, set PORTABLE=no
END
exit 1
