"""Prints the shapes that fit_costs measures: the benchmark's, and seeded random ones."""

import random
from itertools import product

from rapt.bench._cases import gpu_cases

NONE, MASK, BIAS = range(3)
shapes = {}
for case in gpu_cases():
    if case.task in ("forward", "train") and not case.lengths and not case.options:
        overlay = {None: NONE, "bias": BIAS}.get(case.mask, MASK)
        sizes = (case.batch, case.heads, case.kv_heads, case.queries, case.keys, case.width)
        shapes[*sizes, case.dtype.itemsize, case.causal, overlay, case.task == "train"] = None

# Language models' backward passes, which are larger than the random calls.
for (heads, kv_heads), tokens, width, causal in product(
    ((16, 16), (16, 8), (32, 8), (64, 8)), (2048, 4096, 8192), (64, 128), (False, True)
):
    shapes[2, heads, kv_heads, tokens, tokens, width, 2, causal, NONE, True] = None

draw = random.Random(1)
while len(shapes) < 2000:
    group, backward = draw.choice((1, 1, 4, 8)), draw.random() < 0.45
    batch, kv_heads, keys = (round(limit ** draw.random()) for limit in (256, 32, 16384))
    queries = draw.choice((keys, keys, draw.choice((1, 4, 16)), round(4096 ** draw.random())))
    width = draw.choice((32, 48, 64, 64, 64, 80, 96, 128, 128, 128, 160, 192, 256, 512))
    element, causal = draw.choice((2, 2, 2, 4)), draw.random() < 0.4
    overlay = draw.choice((NONE, NONE, NONE, MASK, BIAS))
    work = (
        batch * kv_heads * group * max(queries, 16) * keys * width * element**2 * (1 + 3 * backward)
    )
    if 1e6 < work < 3e11 and batch * kv_heads * group * max(queries, keys) * width < 1e8:
        sizes = (batch, kv_heads * group, kv_heads, queries, keys, width)
        shapes[*sizes, element, causal, overlay, backward] = None

for shape in shapes:
    print(*map(int, shape))
