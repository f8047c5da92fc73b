#!/bin/sh
# Runs mypy and ansible-lint on the collection.
set -eu
cd "$(dirname "$0")/../.."
scripts/venv.sh target/ansible/venv tests/ansible/requirements.txt
PATH=$PWD/target/ansible/venv/bin:$PATH

# Ansible finds a collection only at such a path, and leaves its caches there.
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work/ansible_collections/vgpuctl"
cp -r packaging/ansible "$work/ansible_collections/vgpuctl/host"
cd "$work/ansible_collections/vgpuctl/host"

mypy plugins
ANSIBLE_HOME=$work/home ANSIBLE_COLLECTIONS_PATH=$work LC_ALL=C.UTF-8 ansible-lint </dev/null
