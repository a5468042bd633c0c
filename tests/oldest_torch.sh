#!/bin/sh
# Runs the quick PyTorch tests on the oldest PyTorch that rapt supports. Build the binding first.
# Usage: tests/oldest_torch.sh [folder of the environment, which is made if it is missing]
set -eu
version=2.6.0
home=$(realpath -m "${1:-${XDG_CACHE_HOME:-$HOME/.cache}/rapt/torch-$version}")
cd "$(dirname "$0")/.."

if [ ! -e "$home/.installed" ]; then
    if command -v micromamba >/dev/null; then # its build for the CPU is a fifth of the size
        micromamba create -q -y -p "$home" -c conda-forge python=3.11 \
            "pytorch=$version=cpu_generic*" numpy pytest hypothesis
    else
        "${PYTHON:-python3}" -m venv "$home"
        "$home/bin/pip" install -q --no-compile "torch==$version" numpy pytest hypothesis
    fi
    touch "$home/.installed"
fi

cd tests/python
PYTHONPATH=../../python OMP_NUM_THREADS=1 "$home/bin/python" -m pytest -q -p no:cacheprovider \
    -m "not gpu" -k "not another_process" test_activate.py test_errors.py test_layer.py \
    test_packed_calls.py test_pytorch_tools.py test_sdpa.py test_second_derivatives.py \
    test_transforms.py test_forward_mode.py test_append.py test_fp8_and_trees.py
