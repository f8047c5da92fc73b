#!/bin/sh
# Fails if dist, which is committed and is part of the binary, is not what the source builds.
set -eu
cd "$(dirname "$0")"
fresh=$(mktemp -d)
trap 'rm -rf "$fresh"' EXIT
node_modules/.bin/vite build --logLevel warn --outDir "$fresh"
diff -rq dist "$fresh" || {
    echo "error: console/dist is stale; run \`make console\`, and commit the result" >&2
    exit 1
}
