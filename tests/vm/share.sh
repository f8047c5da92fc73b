#!/bin/sh
# Usage: share.sh DIR
# Fills the directory that the guest mounts: the package, and a later version to upgrade to.
set -eu
build=$(dirname "$0")/../../packaging/deb/build.sh

package=$("$build" "$1")
mv "$package" "$1/vgpuctl.deb"
package=$("$build" "$1" 999.0.0)
mv "$package" "$1/upgrade.deb"
