#!/bin/sh
# A callout or a notifier. It is linked under several names, and acts as the file of its name in
# `manners` says. Every call is noted in `calls`.
name=${0##*/} type=$2 question=$4-$6
own_type='' capabilities='' attributes='' refuses='' dies='' says=''
# shellcheck disable=SC1090
. "$MDEVCTL_ENV_ROOT/manners/$name"

IFS= read -r input
# Which of a parent's devices is asked about depends on the order of a directory.
[ "$question" != get-capabilities ] || set -- "$1" "$2" "$3" "$4" "$5" "$6" "$7" "$8" "${11}" "${12}"
printf '%s\n' "$name $* <$input" >>"$MDEVCTL_ENV_ROOT/calls"

[ "${own_type:-$type}" = "$type" ] || exit 2
[ -z "$says" ] || echo "$says $question" >&2
[ "$question" != "$dies" ] || kill -KILL $$
case $question in
get-capabilities) printf %s "$capabilities" ;;
get-attributes) printf %s "$attributes" ;;
esac
[ "$question" != "$refuses" ] || exit 3
