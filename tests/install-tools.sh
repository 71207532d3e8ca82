#!/bin/sh
# Installs the programs named, unless they are there already. Each has a package of its own name.
set -eu
PATH=$PATH:/usr/sbin
missing=
for tool in "$@"; do
    command -v "$tool" >/dev/null || missing="$missing $tool"
done
[ -n "$missing" ] || exit 0

echo "Installing$missing"
if command -v apt-get >/dev/null; then
    [ "$(id -u)" = 0 ] && sudo= || sudo=sudo
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $missing >/dev/null
else
    echo "Please install these with your package manager:$missing" >&2
    exit 1
fi
