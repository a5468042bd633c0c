"""A server's attention step: append the new tokens, then attend for prefills and decodes at once.

On a GPU the step is captured once as a CUDA graph, and every batch replays it.
"""

from itertools import accumulate

import torch

import rapt

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HEADS, KV_HEADS, WIDTH = 8, 2, 64
MAX_REQUESTS, MAX_TOKENS, PAGES_PER_REQUEST, PAGE_SIZE = 4, 128, 16, 16
PAGES = MAX_REQUESTS * PAGES_PER_REQUEST
# Each step's new tokens, by request.
SCHEDULE = [{0: 100, 1: 7}, {0: 90, 1: 1, 2: 30}, {0: 1, 1: 1, 2: 1, 3: 64}, {0: 1, 3: 1}]

torch.manual_seed(0)
torch.set_default_device(DEVICE)
k_cache, v_cache = torch.empty(2, PAGES, PAGE_SIZE, KV_HEADS, WIDTH, dtype=torch.bfloat16)
pages_of = torch.randperm(PAGES).view(MAX_REQUESTS, -1)

# All that changes between steps is in buffers of fixed sizes.
q = torch.zeros(1, MAX_TOKENS, HEADS, WIDTH, dtype=torch.bfloat16)
k, v = torch.zeros(2, 1, MAX_TOKENS, KV_HEADS, WIDTH, dtype=torch.bfloat16)
out = torch.empty_like(q)
slots = torch.full((MAX_TOKENS,), -1)
offsets = torch.zeros(MAX_REQUESTS + 1, dtype=torch.int32)
lengths = torch.zeros(MAX_REQUESTS, dtype=torch.int32)
pages = torch.zeros(MAX_REQUESTS, PAGES_PER_REQUEST, dtype=torch.int32)


def step():
    rapt.append(k_cache, v_cache, k, v, layout="blhd", slots=slots)
    batch = {"q_offsets": offsets, "k_lengths": lengths, "pages": pages}
    rapt.attention(q, k_cache, v_cache, layout="blhd", causal="bottom_right", out=out, **batch)


def fill_buffers(new_tokens, cached):
    """Returns each request's rows. Spare tokens get the slot -1, and spare requests no tokens."""
    bounds = [0, *accumulate(new_tokens.values())]
    slots.fill_(-1)
    offsets.fill_(bounds[-1])
    lengths.zero_()
    rows = {}
    for i, (request, count) in enumerate(new_tokens.items()):
        rows[request] = slice(bounds[i], bounds[i + 1])
        places = cached[request] + torch.arange(count)
        slots[rows[request]] = (
            pages_of[request, places // PAGE_SIZE] * PAGE_SIZE + places % PAGE_SIZE
        )
        offsets[i], lengths[i], pages[i] = bounds[i], cached[request] + count, pages_of[request]
    return rows


def error_of(outputs, queries, keys, values):
    """Against PyTorch in float64, on one request's (tokens, heads, width)."""
    visible = torch.ones(len(queries), len(keys), dtype=torch.bool).tril(len(keys) - len(queries))
    exact = torch.nn.functional.scaled_dot_product_attention(
        *(x.double().transpose(0, 1) for x in (queries, keys, values)), visible, enable_gqa=True
    ).transpose(0, 1)
    return float((outputs - exact).norm() / exact.norm())


run = step
if DEVICE == "cuda":
    step()  # loads the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    run = graph.replay

history = [k.new_empty(2, 0, KV_HEADS, WIDTH)] * MAX_REQUESTS  # K and V, kept only for the check
for new_tokens in SCHEDULE:
    rows_of = fill_buffers(new_tokens, cached=[kept.shape[1] for kept in history])
    for projection in (q, k, v):
        projection.normal_()
    run()

    errors = []
    for request, rows in rows_of.items():
        history[request] = torch.cat([history[request], torch.cat([k, v])[:, rows]], 1)
        errors.append(error_of(out[0, rows], q[0, rows], *history[request]))
    print(f"new tokens {list(new_tokens.values())}: error {max(errors):.1e}")
    assert all(error < 4e-3 for error in errors)
print("every step matches,", "replayed from one graph" if DEVICE == "cuda" else "run eagerly")
