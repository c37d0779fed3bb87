#!/bin/bash
# Put a Windows Python, and the wheels that the tests need, into a folder, with a launcher that runs it under
# Wine. It needs x86-64 Linux with Wine and micromamba, and changes nothing outside that folder.
#
#     tools/windows-emulator.sh .tools/windows
#     .tools/windows/python -m gemmsmith info
set -euo pipefail

folder=$(realpath -m "${1:?give the folder to fill}")
project=$(realpath "$(dirname "$0")/..")
python=${PYTHON:-python3}
windows_python=3.12
root=$folder/root

for tool in wine micromamba; do
    command -v $tool >/dev/null || { echo "$0: install $tool first" >&2; exit 1; }
done

# Wine 8 aborts inside _wmi and CopyFile2. Without them, `platform` and `shutil` take other ways.
unpack_python() {
    micromamba create --quiet --yes --prefix "$root" --platform win-64 --override-channels \
        --channel conda-forge python=$windows_python >/dev/null
    rm "$root/DLLs/_wmi.pyd"
    sed -i 's/hasattr(_winapi, "CopyFile2")/False/' "$root/Lib/shutil.py"
}

# Wheels built by newer Rust compilers call ProcessPrng, which Wine 8 lacks. pip reads markers as on Linux, so
# it would leave out colorama.
unpack_wheels() {
    "$python" - "$project/pyproject.toml" >"$folder/requirements.txt" <<'PYTHON'
import sys, tomllib
print(*tomllib.load(open(sys.argv[1], "rb"))["project"]["dependencies"], sep="\n")
PYTHON
    "$python" -m pip install --quiet --disable-pip-version-check --root-user-action ignore --no-compile \
        --no-warn-conflicts --target "$root/Lib/site-packages" --upgrade --only-binary :all: \
        --python-version $windows_python --platform win_amd64 --requirement "$folder/requirements.txt" \
        matplotlib onnx onnxruntime threadpoolctl pytest pytest-timeout colorama 'safetensors<0.4.4' 'hypothesis<6.140'
}

# Wine's own C runtime lacks functions that NumPy calls, so conda-forge's is used. Python cannot start on the
# handles that Wine makes of files, hence the pipes.
write_launcher() {
    cat >"$folder/python" <<LAUNCHER
#!/bin/bash
set -o pipefail
unset OPENBLAS_CORETYPE OPENBLAS_L2_SIZE PYTHONDONTWRITEBYTECODE
export WINEPREFIX="$folder/prefix" WINEDEBUG=-all WINEDLLOVERRIDES='ucrtbase=n;winedbg.exe=d;mscoree=;mshtml='
export WINEPATH="Z:$root;Z:$root/Library/bin" PYTHONPATH="\${PYTHONPATH:+Z:\${PYTHONPATH//:/;Z:};}Z:$project/src"
{ true | wine "$root/python.exe" "\$@" 2>&1 >&3 3>&- | cat >&2; } 3>&1 | cat
LAUNCHER
    chmod +x "$folder/python"
}

rm -rf "$folder"/{python,root,prefix}
mkdir -p "$folder"
unpack_python
unpack_wheels
WINEPREFIX=$folder/prefix WINEDEBUG=-all WINEDLLOVERRIDES='mscoree=;mshtml=' \
    wine winecfg -v win10 </dev/null >/dev/null 2>&1
write_launcher
