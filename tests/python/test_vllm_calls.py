"""The vLLM backend's calls and cache layouts, without vLLM. tests/engines runs the engine."""

import subprocess
import sys
from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch

from plain import assert_near, normal, plain_attention
from rapt.vllm._layer import Batch, Layer

HEADS, KV_HEADS, PAGE_SIZE, FP8 = 8, 2, 16, torch.float8_e4m3fn
MIXED = [(1, 1328), (5, 18), (129, 463)]  # each request's queries, and its keys with those
DECODES = [(1, 523), (1, 37), (1, 2011)]
# The order in memory of the cache's (pages, heads, page size) and the layers, outermost first.
LAYOUTS = {"LBNHC": (3, 0, 2, 1), "LBHNC": (3, 0, 1, 2), "BLHNC": (0, 3, 1, 2)}


class Engine:
    """Owns a layer's cache, and buffers for `requests` requests with `tokens` new tokens."""

    def __init__(
        self, device, width=64, layout="LBNHC", pages=256, requests=4, tokens=144, **options
    ):
        self.layer = Layer(HEADS, width, 0.11, KV_HEADS, **options)
        self.is_fp8 = self.layer.kv_cache_dtype == "fp8"
        self.scales = SimpleNamespace(
            _k_scale=torch.tensor([0.02, 0.3], device=device),
            _v_scale=torch.tensor(0.05, device=device),
        )
        order, extents = LAYOUTS[layout], (pages, KV_HEADS, PAGE_SIZE, 2)
        memory = torch.empty(
            (*(extents[axis] for axis in order), 2 * width),
            dtype=torch.uint8 if self.is_fp8 else torch.bfloat16,
            device=device,
        )
        self.cache = memory.permute(*map(order.index, range(4)), 4)[:, :, :, 1]
        self.cache[-256:] = 0xFF if self.is_fp8 else torch.nan  # the only pages in use
        # Views of one projection, as a model has.
        shape = (tokens, HEADS + 2 * KV_HEADS, width)
        (self.projection,) = normal(shape, dtype=torch.bfloat16, device=device)
        self.q, self.k, self.v = self.projection.split([HEADS, KV_HEADS, KV_HEADS], 1)
        self.out = torch.empty_like(self.q)
        self.slots = torch.full((tokens,), -1, device=device)
        shapes = (requests + 1, requests, (requests, 128))
        buffers = (torch.zeros(shape, dtype=torch.int32, device=device) for shape in shapes)
        self.batch = Batch(tokens, *buffers)

    def schedule(self, requests):
        """Caches the requests' earlier keys, and refills the buffers for their new tokens."""
        batch, device, width = self.batch, self.q.device, self.q.shape[-1]
        free = (len(self.cache) - 1 - torch.randperm(256)).tolist()
        self.bounds = [0, *accumulate(new for new, _ in requests)]
        self.projection.normal_()
        self.slots.fill_(-1)
        batch.seq_lens.zero_()
        batch.query_start_loc.fill_(self.bounds[-1])
        self.keys = []
        for i, (new, length) in enumerate(requests):
            pages = torch.tensor([free.pop() for _ in range(0, length, PAGE_SIZE)])
            slots = (pages[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE)).flatten()[:length]
            old = normal(*[(length - new, KV_HEADS, width)] * 2, dtype=self.q.dtype, device=device)
            self.layer.do_kv_cache_update(self.scales, *old, self.cache, slots[:-new].to(device))
            rows = slice(*self.bounds[i : i + 2])
            self.slots[rows], batch.block_table[i, : len(pages)] = slots[-new:], pages
            batch.query_start_loc[i], batch.seq_lens[i] = rows.start, length
            self.keys.append([torch.cat([old[0], self.k[rows]]), torch.cat([old[1], self.v[rows]])])

    def step(self):
        self.layer.do_kv_cache_update(self.scales, self.k, self.v, self.cache, self.slots)
        self.layer.forward(self.scales, self.q, self.k, self.v, self.cache, self.batch, self.out)

    def stored(self, x, scale):
        scale = scale.view(-1, 1).double()
        return (x / scale).float().clamp(-448, 448).to(FP8).double() * scale if self.is_fp8 else x

    def check(self, causal="bottom_right", **options):
        for i, (k, v) in enumerate(self.keys):
            rows = slice(*self.bounds[i : i + 2])
            k, v = self.stored(k, self.scales._k_scale), self.stored(v, self.scales._v_scale)
            q, k, v, out = (x.transpose(0, 1)[None] for x in (self.q[rows], k, v, self.out[rows]))
            assert_near(out, plain_attention(q, k, v, causal=causal, scale=0.11, **options))
        assert not self.out[self.bounds[-1] : self.batch.num_actual_tokens].any()

    def run(self, requests, **options):
        self.schedule(requests)
        self.step()
        self.check(**options)


caches = pytest.mark.parametrize("cache", ["auto", "fp8"])


@caches
@pytest.mark.parametrize("width", [40, 72, 80, 128, 256])
def test_widths(device, width, cache):
    engine = Engine(device, width, kv_cache_dtype=cache)
    engine.run(MIXED)
    engine.run(DECODES)


@caches
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout, cache):
    Engine(device, layout=layout, kv_cache_dtype=cache).run(MIXED)


@caches
def test_pages_beyond_two_to_the_31_elements(device, cache):
    """On the CPU, memory that is never touched is never given."""
    engine = Engine(device, 256, "BLHNC", pages=2**16 + 256, kv_cache_dtype=cache)
    assert (len(engine.cache) - 256) * engine.cache.stride(0) >= 2**31
    engine.run(MIXED)


@caches
@pytest.mark.parametrize("option", ["window", "softcap", "alibi", "sinks", "not causal"])
def test_options(device, option, cache):
    slopes = torch.logspace(-1, -3, HEADS, device=device)
    sinks = (5 + torch.randn(HEADS, device=device)).bfloat16()
    theirs, plain = {
        "window": ({"sliding_window": 100}, {"window": (99, 0)}),
        "softcap": ({"logits_soft_cap": 1.5}, {"softcap": 1.5}),
        "alibi": ({"alibi_slopes": slopes.tolist()}, {"alibi": slopes}),
        "sinks": ({"sinks": torch.nn.Parameter(sinks, requires_grad=False)}, {"sinks": sinks}),
        "not causal": ({"sliding_window": 9}, {"window": (8, 8), "causal": False}),
    }[option]
    with torch.device(device):  # as vLLM builds its models
        engine = Engine(device, kv_cache_dtype=cache, **theirs)
    engine.batch.causal = option != "not causal"
    engine.run(MIXED, **plain)


@pytest.mark.parametrize("window", [None, 9])
def test_an_encoder_needs_no_cache(device, window):
    engine = Engine(device, attn_type="encoder_only", sliding_window=window)
    engine.schedule([(100, 100), (1, 1), (37, 37)])
    engine.cache, engine.batch.causal = torch.tensor([]), False
    engine.step()
    engine.check(causal=False, window=(window and window - 1,) * 2)


def test_padding_that_only_the_model_has(device):
    """A piecewise graph pads the model's tokens, but not the attention's."""
    engine = Engine(device)
    engine.schedule(MIXED)
    engine.slots, engine.batch.num_actual_tokens = engine.slots[:135], 135
    engine.step()
    engine.check()


@caches
def test_one_graph_serves_any_batch(gpu, cache):
    engine, graph = Engine(gpu, 128, kv_cache_dtype=cache), torch.cuda.CUDAGraph()
    engine.run(DECODES)
    with torch.cuda.graph(graph):
        engine.step()
    for requests in (MIXED, DECODES, [(144, 144)], [(4, 900), (17, 17), (1, 1), (60, 2000)]):
        engine.schedule(requests)
        graph.replay()
        engine.check()


def test_a_run_that_measures_memory_gives_zeros():
    out = torch.ones(3, HEADS, 8)
    assert not Layer(HEADS, 8, 1).forward(None, out, out, out, torch.tensor([]), None, out).any()


def test_refusals():
    with pytest.raises(ValueError, match="kv_cache_dtype is 'fp8_e5m2'"):
        Layer(HEADS, 8, 1, kv_cache_dtype="fp8_e5m2")
    with pytest.raises(TypeError, match="chunk_lookback"):
        Layer(HEADS, 8, 1, chunk_lookback=1)
    with pytest.raises(NotImplementedError, match="output_scale"):
        Layer(HEADS, 8, 1).forward(*[None] * 7, output_scale=torch.ones(()))


def test_the_plugin_needs_neither_vllm_nor_pytorch():
    script = (
        "import sys; sys.modules.update(vllm=None, torch=None); import rapt.vllm as p; p.register()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
