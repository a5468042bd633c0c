"""Times rapt.jax beside JAX's own attention: cuDNN's on a GPU, and XLA's on the CPU."""

import os
import time
from functools import partial

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np

import rapt

ON_GPU = jax.default_backend() == "gpu"
THEIRS, DTYPE, SHRINK, CALLS = ("cudnn", "bfloat16", 1, 30) if ON_GPU else ("xla", "float32", 16, 1)
CASES = [  # batch, length, heads, K/V heads, width, causal
    (4, 4096, 16, 16, 128, False),
    (4, 4096, 32, 8, 128, True),
    (8, 2048, 16, 16, 64, True),
]


def forward(attention, q, k, v, d_out):
    return [attention(q, k, v)]


def training(attention, q, k, v, d_out):
    return jax.vjp(attention, q, k, v)[1](d_out)


def milliseconds(function, inputs):
    start = time.perf_counter()
    for _ in range(CALLS):
        result = function(*inputs)
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / CALLS * 1e3


def main():
    print(f"{jax.devices()[0].device_kind}, {DTYPE}, JAX {jax.__version__}")
    print(f"{'':46}{THEIRS + ' ms':>9}  rapt ms  speed-up  difference")
    # Drawing every element would take longer than the timing.
    pools = np.random.default_rng(0).standard_normal((4, 999_983)).astype(jax.numpy.dtype(DTYPE))
    for batch, length, heads, kv_heads, width, causal in CASES:
        shapes = [(batch, length // SHRINK, n, width) for n in (heads, kv_heads, kv_heads, heads)]
        inputs = jax.device_put(list(map(np.resize, pools, shapes)))
        for step in (forward, training):
            functions = [
                jax.jit(partial(step, partial(f, is_causal=causal, implementation=THEIRS)))
                for f in (jax.nn.dot_product_attention, rapt.jax.dot_product_attention)
            ]
            a, b = (np.asarray(f(*inputs)[0])[-1].astype("f") for f in functions)
            rounds = [[milliseconds(f, inputs) for f in functions] for _ in range(3)]
            theirs, ours = np.median(rounds, 0)
            name = f"{shapes[0]} over {kv_heads}{', causal' * causal}, {step.__name__}"
            difference = np.linalg.norm(a - b) / np.linalg.norm(a)
            print(f"{name:46}{theirs:9.3f}{ours:9.3f}{theirs / ours:10.2f}{difference:12.1e}")


if __name__ == "__main__":
    main()
