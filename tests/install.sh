#!/bin/sh
# Usage: tests/install.sh BUILD. Installs the C library and the wheel outside the checkout, and runs
# programs against each. The wheel takes BUILD's GPU kernels.
set -eux
root=$PWD
build=$(realpath "$1")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

cmake --install "$build" --prefix prefix
cp -r "$root/examples" .
cmake -S examples -B examples/build -DCMAKE_PREFIX_PATH="$work/prefix"
cmake --build examples/build --target minimal paged_decode
examples/build/minimal
examples/build/paged_decode
PKG_CONFIG_PATH=$(dirname "$(find "$work/prefix" -name rapt.pc)")
export PKG_CONFIG_PATH
# shellcheck disable=SC2046
cc examples/minimal.c $(pkg-config --cflags --libs rapt) -o minimal
LD_LIBRARY_PATH=$PKG_CONFIG_PATH/.. ./minimal

"${PYTHON:-python3}" -m venv venv
venv/bin/pip install -q numpy build
SKBUILD_CMAKE_DEFINE="RAPT_COMPILE_KERNELS=OFF;RAPT_KERNEL_FOLDER=$build/kernels" \
    venv/bin/python -m build --outdir dist "$root" >build.log 2>&1 || { cat build.log; exit 1; }
test "$(stat -c %s dist/rapt_attention-*-cp311-abi3-*.whl)" -le 25000000
# It holds the kernels once.
test "$(stat -c %s dist/*.whl)" -le $(($(cat "$build"/kernels/*.fatbin | wc -c) + 2000000))
venv/bin/pip install -q dist/*.whl
venv/bin/python -m rapt.info
# shellcheck disable=SC2046
cc examples/paged_decode.c examples/device.c $(venv/bin/python -m rapt.info --cflags --libs) -lm -ldl -o from_wheel
./from_wheel
venv/bin/python -c '
import numpy, rapt
x = numpy.ones((1, 2, 3, 4), "float32")
assert numpy.allclose(rapt.attention(x, x, x, causal=True), 1)'
