#!/usr/bin/env bash
# Builds the Dockerfile and runs the image, with no Docker engine and no image registry. Not part of tests/run.
#
#   tests/sidecar/build_image.sh [FOLDER]
#
# Needs root on Debian, debootstrap, buildah, and pytest from the project's environment on PATH. The base is
# bootstrapped from the mirror that apt uses. With a FOLDER, the base is kept there for the next run.
set -euo pipefail
cd "$(dirname "$0")/../.."
for program in debootstrap buildah pytest; do
  command -v "$program" >/dev/null || { echo "Install $program first." >&2; exit 1; }
done
[ "$(id -u)" = 0 ] || { echo "Run this as root." >&2; exit 1; }

if (($#)); then
  mkdir -p "$1" && work=$(realpath "$1")
else
  work=$(mktemp -d) && trap 'rm -rf --one-file-system "$work"' EXIT
fi
export BUILDAH_ISOLATION=chroot BUILDAH_FORMAT=docker CONTAINERS_STORAGE_CONF=$work/storage.conf
printf '[storage]\ndriver = "vfs"\ngraphroot = "%s/images"\nrunroot = "%s/run"\n' "$work" "$work" >"$work/storage.conf"

if ! buildah inspect --type image localhost/base >/dev/null 2>&1; then
  suite=$(. /etc/os-release && echo "$VERSION_CODENAME")
  # shellcheck disable=SC2016  # apt expands it
  mirror=$(apt-get indextargets --format '$(REPO_URI)' "Release: $suite" "Origin: Debian" | sort -u | sed -n 1p)
  [ -n "$mirror" ] || { echo "apt knows no Debian mirror. Run apt-get update." >&2; exit 1; }
  base=$(buildah from scratch)
  root=$(buildah mount "$base")
  debootstrap --variant=minbase --include=python3,python3-venv "$suite" "$root" "$mirror" >"$work/debootstrap.log"
  # Like the official slim images, it has no bytecode.
  rm -rf "$root"/var/cache/apt/archives/*.deb
  find "$root/usr/lib" -name __pycache__ -prune -exec rm -r {} +
  buildah config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$base"
  buildah commit --quiet --rm "$base" localhost/base
fi

# While building, pip trusts what this machine trusts and uses its index. Neither is left in the image.
mkdir -p "$work/pip"
printf '[global]\ncert = /run/pip/ca.crt\n' >"$work/pip/pip.conf"
if index=${PIP_INDEX_URL:-$(python3 -m pip config get global.index-url 2>/dev/null)}; then
  echo "index-url = $index" >>"$work/pip/pip.conf"
fi
build=(buildah bud --pull-never --build-arg BASE=localhost/base)
"${build[@]}" --volume "$work/pip/pip.conf:/etc/pip.conf:ro" \
  --volume "${PIP_CERT:-/etc/ssl/certs/ca-certificates.crt}:/run/pip/ca.crt:ro" --tag localhost/tunnelkit .
"${build[@]}" --tag localhost/tools tests/sidecar/tools

pytest -q tests/sidecar/image_checks.py
