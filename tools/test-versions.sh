#!/bin/bash
# Run a short suite at one end of the versions that the project allows, in an environment that micromamba makes.
#
#     tools/test-versions.sh lowest           the oldest Python, and the lowest declared version of each package
#     tools/test-versions.sh newest           the newest Python and packages
#     tools/test-versions.sh free-threaded    the same without the GIL
set -euo pipefail
cd "$(dirname "$0")/.."

kind=${1:?give lowest, newest or free-threaded}
folder=$PWD/.tools/$kind
python=$folder/bin/python
suite=(tests/cpu/test_{pool,system}.py tests/operators/test_{matmul,saving}.py tests/cli/test_{run,verify}.py
    tests/test_released_files.py tests/core/test_fork.py)
wheels=(pytest pytest-timeout hypothesis)

case $kind in
lowest)
    # conda-forge has a build of torch without CUDA, a tenth of the size.
    packages=(python=3.11 pytorch-cpu=2.6)
    extras=(opencl onnx torch bench)
    suite+=(tests/opencl/test_arrays.py tests/torch/test_fusion.py tests/cli/test_bench.py
        tests/core/test_importers.py tests/onnx/test_{session,decoders}.py)
    ;;
newest)
    packages=(python) extras=(onnx)
    suite+=(tests/onnx/test_bad_input.py) # which needs no ONNX Runtime, whose wheels for a new Python come late
    ;;
free-threaded)
    packages=(python-freethreading) extras=()
    wheels+=('safetensors>=0.9.0rc0') # the first that needs no Rust compiler here
    ;;
*) echo "$0: give lowest, newest or free-threaded" >&2 && exit 2 ;;
esac

rm -rf "$folder"
micromamba create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge pip "${packages[@]}"
"$python" - "$kind" "${extras[@]}" >"$folder/requirements.txt" <<'PYTHON'
import sys, tomllib
kind, *extras = sys.argv[1:]
project = tomllib.load(open("pyproject.toml", "rb"))["project"]
for requirement in sum((project["optional-dependencies"][extra] for extra in extras), project["dependencies"]):
    print(requirement.replace(">=", "==") if kind == "lowest" else requirement)
PYTHON
"$python" -m pip install --quiet --disable-pip-version-check --root-user-action ignore --no-compile \
    --requirement "$folder/requirements.txt" --editable . "${wheels[@]}"
"$python" -VV
[ "$kind" != free-threaded ] || export PYTHON_GIL=0 # whatever an extension asks for
unset PYTHONDONTWRITEBYTECODE
OPENBLAS_NUM_THREADS=1 "$python" -m pytest --quiet "${suite[@]}"
