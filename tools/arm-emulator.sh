#!/bin/bash
# Unpack QEMU, an arm64 Python and the wheels that the tests need into a folder. It runs on x86-64 Debian or
# Ubuntu, needs no privileges, and changes nothing outside that folder.
#
#     tools/arm-emulator.sh .tools/arm
#     QEMU_CPU=neoverse-n1 .tools/arm/python -m gemmsmith info
set -euo pipefail

folder=$(realpath -m "${1:?give the folder to fill}")
project=$(realpath "$(dirname "$0")/..")
python=${PYTHON:-python3}
arm_python=3.13
downloads=$folder/downloads
keyring=/usr/share/keyrings/debian-archive-keyring.gpg

if [ ! -f $keyring ]; then
    echo "$0: Debian's packages cannot be verified; install debian-archive-keyring" >&2
    exit 1
fi
mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep '/debian/$' | head -1 || true)
mirror=${DEBIAN_MIRROR:-${mirror:-http://deb.debian.org/debian}}

# apt-get for one suite and architecture, with lists of its own and nothing counted as installed.
private_apt() {
    local suite=$1 architecture=$2 state=$downloads/$1
    shift 2
    mkdir -p "$state"/{lists/partial,archives/partial,none}
    touch "$state/status"
    echo "deb [signed-by=$keyring] $mirror $suite main" >"$state/sources.list"
    apt-get -qq -o Dir::Etc::SourceList="$state/sources.list" -o Dir::Etc::SourceParts="$state/none" \
        -o Dir::State="$state" -o Dir::State::status="$state/status" -o Dir::Cache="$state" \
        -o APT::Architecture="$architecture" -o APT::Architectures="$architecture" \
        -o APT::Sandbox::User="$(id -un)" "$@"
}

# SME2 needs a newer QEMU than any stable release has. It is linked statically, so it runs on older ones.
unpack_qemu() {
    private_apt trixie-backports amd64 update
    (cd "$downloads" && private_apt trixie-backports amd64 download qemu-user)
    dpkg --fsys-tarfile "$downloads"/qemu-user_*.deb | tar -xO ./usr/bin/qemu-aarch64 >"$folder/qemu-aarch64"
    chmod +x "$folder/qemu-aarch64"
}

unpack_python() {
    private_apt trixie arm64 update
    private_apt trixie arm64 install --yes --download-only --no-install-recommends python$arm_python libstdc++6
    for package in "$downloads"/trixie/archives/*.deb; do dpkg --extract "$package" "$folder/root"; done
    ln -sfn usr/lib "$folder/root/lib"
}

# Under emulation, ml_dtypes 0.7 takes over 20 s to import.
unpack_wheels() {
    "$python" - "$project/pyproject.toml" >"$downloads/requirements.txt" <<'PYTHON'
import sys, tomllib
print(*tomllib.load(open(sys.argv[1], "rb"))["project"]["dependencies"], sep="\n")
PYTHON
    "$python" -m pip install --quiet --disable-pip-version-check --root-user-action ignore --no-compile \
        --no-warn-conflicts --target "$folder/wheels" --only-binary :all: --python-version $arm_python \
        --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
        --requirement "$downloads/requirements.txt" 'ml_dtypes<0.6' onnx
}

# Left to choose, NumPy's OpenBLAS takes SME to imply SVE. Without byte code, imports take three times as long.
write_launcher() {
    cat >"$folder/python" <<LAUNCHER
#!/bin/sh
ulimit -c 0
unset OPENBLAS_L2_SIZE PYTHONDONTWRITEBYTECODE
export OPENBLAS_CORETYPE=ARMV8 OPENBLAS_NUM_THREADS=1 QEMU_CPU="\${QEMU_CPU:-max}"
export PYTHONPATH="\${PYTHONPATH:+\$PYTHONPATH:}$project/src:$folder/wheels"
exec "$folder/qemu-aarch64" -L "$folder/root" "$folder/root/usr/bin/python$arm_python" "\$@"
LAUNCHER
    chmod +x "$folder/python"
}

rm -rf "$downloads" "$folder"/{python,root,wheels}
mkdir -p "$downloads"
unpack_qemu
unpack_python
unpack_wheels
rm -rf "$downloads"
write_launcher
