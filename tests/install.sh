#!/bin/sh
# Installs vgpuctl from a git URL, as a user would, and has it do the main job outside the checkout.
set -eu
checkout=$(cd "$(dirname "$0")/.." && pwd -P)
cd "$checkout"

# With the checkout's settings and target directory, the dependencies are built already.
build=$(realpath -m "${CARGO_TARGET_DIR:-target}")
set -- --config "$checkout/.cargo/config.toml" --target-dir "$build"
for crate in crates/*; do
    set -- "$@" --config "profile.dev.package.vgpuctl-${crate#crates/}.opt-level=0"
done

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
trap 'exit 130' INT TERM

# Cargo can fetch neither from an unpacked archive nor from a shallow clone.
repository=$checkout
if [ ! -e .git ] || [ "$(git rev-parse --is-shallow-repository)" = true ]; then
    repository=$scratch/repository
    mkdir "$repository"
    tar -c --exclude=./target --exclude=./.git . | tar -x --no-same-owner -C "$repository"
    git -C "$repository" init --quiet
    git -C "$repository" add --all
    GIT_CONFIG_GLOBAL=/dev/null git -C "$repository" -c user.name=test -c user.email=test@example.invalid \
        commit --quiet -m "The sources"
fi

cd "$scratch"
cp "$checkout/config/reference.toml" .
# The package is named, since cargo finds the fuzz crate in the repository too.
cargo install --quiet --debug --locked --root prefix "$@" \
    --git "file://$repository" --rev "$(git -C "$repository" rev-parse HEAD)" vgpuctl

vgpuctl() {
    prefix/bin/vgpuctl --sim host --config reference.toml "$@"
}

vgpuctl sim init >/dev/null
vgpuctl apply >/dev/null 2>apply.log || { cat apply.log >&2 && exit 1; }
vgpuctl status --check >/dev/null
providers=$(vgpuctl inventory | grep -c CUSTOM_NVIDIA_ || true)
if [ "$providers" -ne 6 ]; then
    echo "error: the installed vgpuctl reports $providers resource providers, and not 6" >&2
    exit 1
fi
echo "the installed vgpuctl applied the reference layout"
