#!/bin/sh
# Runs the vLLM backend in the real engine, on the CPU. Build the binding first.
# Usage: tests/vllm.sh [folder of the environment, which is made if it is missing]
set -eu
version=0.36.0
home=$(realpath -m "${1:-${XDG_CACHE_HOME:-$HOME/.cache}/rapt/vllm-$version}")
cd "$(dirname "$0")/.."

if [ ! -e "$home/.installed" ]; then
    "${PYTHON:-python3}" -m venv "$home"
    "$home/bin/pip" install -q --no-compile "vllm==$version" pytest
    touch "$home/.installed"
fi

PYTHONPATH="$PWD/python" "$home/bin/python" -m pytest -q -p no:cacheprovider tests/engines
