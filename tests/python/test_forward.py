"""The meaning of the native call. tests/c compares every backend with the reference; these tests
also pin the reference itself, to PyTorch's operators and to known values."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel

import rapt
from plain import FLOATS, HALVES, assert_near, normal, plain_attention, relative_error

SIDE = st.none() | st.integers(0, 60)


@pytest.mark.parametrize("backend", [pytest.param("auto", marks=pytest.mark.emulated), "reference"])
@given(
    queries=st.integers(1, 150),
    keys=st.integers(1, 300),
    group=st.integers(1, 3),
    width=st.sampled_from([4, 40, 64]),
    dtype=st.sampled_from(FLOATS),
    causal=st.sampled_from([False, "top_left", "bottom_right"]),
    window=st.tuples(SIDE, SIDE),
    chosen=st.sets(st.sampled_from(["mask", "bias", "alibi", "sinks", "softcap", "scale"])),
)
def test_options_combine(
    device, backend, queries, keys, group, width, dtype, causal, window, chosen
):
    q, k, v, bias = normal(
        (2, 2 * group, queries, width),
        (2, 2, keys, width),
        (2, 2, keys, 24),
        (2, 1, queries, keys),
        dtype=dtype,
        device=device,
    )
    sinks = torch.randn(2 * group, device=device)
    given = {
        "mask": bias.flip(0) > -1,
        "bias": bias,
        "alibi": sinks.abs() / 50,
        "sinks": sinks,
        "softcap": 5.0,
        "scale": -0.1,
    }
    keywords = {name: given[name] for name in chosen} | {
        "causal": causal,
        "window": window,
        "return_lse": True,
    }
    out, lse = rapt.attention(q, k, v, backend=backend, **keywords)
    expected, expected_lse = plain_attention(q, k, v, **keywords)
    assert_near(out, expected)
    torch.testing.assert_close(lse, expected_lse.float(), atol=2e-5, rtol=1e-5)


def check_accuracy(device, backends, dtype, queries, keys, width):
    q, k, v = normal(
        (1, 8, queries, width), (1, 2, keys, width), (1, 2, keys, width), dtype=dtype, device=device
    )
    exact = plain_attention(q, k, v)
    rounding = relative_error(exact.to(dtype), exact)
    for backend in backends:
        error = relative_error(rapt.attention(q, k, v, backend=backend), exact)
        assert error <= (1.5 * rounding if dtype in HALVES else 2e-6)
        if dtype in HALVES:
            assert (
                relative_error(rapt.attention(q, k, v, backend=backend, precise=True), exact)
                <= 1.03 * rounding
            )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("queries", "keys", "width"),
    [(256, 16, 64), (256, 1000, 128), (8, 16384, 64), (100, 16384, 256)],
)
def test_accuracy(device, on_gpu, dtype, queries, keys, width):
    check_accuracy(device, ("auto", "mma") if on_gpu else ("auto",), dtype, queries, keys, width)


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("keys", "width"), [(16, 64), (1000, 128)])
def test_accuracy_on_hopper(gpu, hopper, dtype, keys, width):
    check_accuracy(gpu, ("hopper",), dtype, 256, keys, width)


def peaked(queries, keys, width, times, dtype, device):
    q, k, v = normal((1, 2, queries, width), *[(1, 2, keys, width)] * 2, dtype=dtype, device=device)
    return q * times, k, v


def check_peaked_accuracy(device, backend, dtype, times):
    """The yardstick rounds the weights, of which a row's largest is 1, and the result."""
    q, k, v = peaked(128, 700, 64, times, dtype, device)
    scores = q.double() @ k.double().mT / 8
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    exact, rounded = (
        w.double() @ v.double() / weights.sum(-1, keepdim=True)
        for w in (weights, weights.to(dtype))
    )
    error = relative_error(rapt.attention(q, k, v, backend=backend), exact)
    assert error <= 1.05 * relative_error(rounded.to(dtype), exact)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("times", [1, 2, 5, 30])
class TestPeakedAccuracy:
    def test_on_the_cpu(self, dtype, times):
        torch.manual_seed(0)
        check_peaked_accuracy("cpu", "cpu", dtype, times)

    @pytest.mark.emulated
    def test_on_a_gpu(self, gpu, gpu_backend, dtype, times):
        check_peaked_accuracy(gpu, gpu_backend, dtype, times)

    @pytest.mark.parametrize("width", [64, 128])
    def test_beside_cudnn(self, gpu, hopper, dtype, times, width):
        q, k, v = peaked(4096, 4096, width, times, dtype, gpu)
        exact = plain_attention(q, k, v)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            theirs = torch.nn.functional.scaled_dot_product_attention(q, k, v)
        ours = rapt.attention(q, k, v, backend="hopper")
        assert relative_error(ours, exact) <= 1.05 * relative_error(theirs, exact)


@pytest.mark.emulated
@pytest.mark.parametrize("shift", [-5000, -200, -2, 350, 5000])
def test_maxima_of_either_sign_and_any_size(gpu, gpu_backend, shift):
    """Scores rise towards the first key, so maxima may cross 0, or the largest that folds."""
    q, k, v = peaked(20, 900, 64, 1, torch.bfloat16, gpu)
    q[..., 0], k[..., 0] = 8, torch.linspace(shift + 9, shift - 9, 900)
    assert_near(rapt.attention(q, k, v, backend=gpu_backend), plain_attention(q, k, v))


def test_output_follows_the_query(device, on_gpu):
    (packed,) = normal((1, 2048, 3, 8, 64), dtype=torch.float16, device=device)
    q, k, v = packed.permute(2, 0, 3, 1, 4)
    for backend in ("hopper", "mma", "reference") if on_gpu else ("cpu",):
        out = rapt.attention(q, k, v, causal=True, backend=backend)
        assert out.stride()[1:] == (64, 512, 1)
        assert out.transpose(1, 2).view(1, 2048, 512).data_ptr() == out.data_ptr()
        assert "copied" not in str(rapt.explain(q, k, v, causal=True, backend=backend))
    assert rapt.attention(q[:, :, :9], k, v[..., :32]).stride()[1:] == (32, 256, 1)


@pytest.mark.emulated
def test_layouts_agree(device):
    q, k, v = normal(*[(2, 50, 4, 16)] * 3, device=device)
    assert torch.equal(
        rapt.attention(q, k, v, layout="blhd").transpose(1, 2),
        rapt.attention(*(x.transpose(1, 2) for x in (q, k, v))),
    )


@pytest.mark.emulated
@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("queries", [2, 70])
class TestKnownValues:
    @pytest.fixture(autouse=True)
    def inputs(self, device, backend, queries):
        self.q, self.k, self.v = normal(
            (1, 1, queries, 16), *[(1, 1, 3000, 16)] * 2, dtype=torch.bfloat16, device=device
        )
        with rapt.options(backend=backend):
            yield

    def test_no_visible_key(self, device):
        hidden, sinks = (
            torch.zeros(1, 1, 1, 1, dtype=torch.bool, device=device),
            torch.tensor([2.5], device=device),
        )
        out, lse = rapt.attention(self.q, self.k, self.v, mask=hidden, return_lse=True)
        assert not out.any() and (lse == -torch.inf).all()
        out, lse = rapt.attention(
            self.q, self.k[:, :, :0], self.v[:, :, :0], sinks=sinks, return_lse=True
        )
        assert not out.any() and (lse == 2.5).all()

    @pytest.mark.parametrize("value", [-1e9, torch.finfo(torch.float32).min])
    def test_huge_bias_averages(self, device, value):
        out = rapt.attention(
            self.q, self.k, self.v, bias=torch.full((1, 1, 1, 1), value, device=device)
        )
        assert_near(out, self.v.double().mean(2, keepdim=True).expand_as(out))

    @pytest.mark.parametrize(("query", "rest", "first"), [(256, -220, -200), (1e5, 9e4, 1e5)])
    def test_leading_key_wins(self, query, rest, first):
        q, k = torch.zeros_like(self.q), torch.zeros_like(self.k)
        q[..., 0], k[..., 0], k[:, :, 0, 0] = query, rest, first
        assert torch.equal(rapt.attention(q, k, self.v, scale=1), self.v[:, :, :1].expand_as(q))

    def test_nan_in_a_query_shows(self):
        self.q[0, 0, 1, 3] = torch.nan
        assert rapt.attention(self.q, self.k, self.v).isnan().all(-1).nonzero().tolist() == [
            [0, 0, 1]
        ]


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("keywords", "seen"),
    [
        ({"causal": "top_left"}, [1, 2]),
        ({"causal": "bottom_right"}, [4, 5]),
        ({"causal": "bottom_right", "window": (3, None)}, [4, 4]),
        ({"window": (0, 0)}, [1, 1]),
    ],
)
def test_keys_seen(device, keywords, seen):
    q, k = torch.zeros(1, 1, 2, 8, device=device), torch.zeros(1, 1, 5, 8, device=device)
    assert (
        rapt.attention(q, k, k, return_lse=True, **keywords)[1].exp().round().flatten().tolist()
        == seen
    )


@pytest.mark.emulated
def test_packed_sequences(device):
    q, k, v = normal(*[(1, 2, 946, 32)] * 3, dtype=torch.float16, device=device)
    bounds = [0, 144, 432, 944]
    offsets = torch.tensor(bounds, device=device)
    out = rapt.attention(q, k, v, causal=True, q_offsets=offsets, k_offsets=offsets)
    for rows in map(slice, bounds, bounds[1:]):
        assert_near(
            out[:, :, rows],
            plain_attention(q[:, :, rows], k[:, :, rows], v[:, :, rows], causal=True),
        )
    assert not out[:, :, 944:].any()


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("queries", "keys", "width"),
    [
        (60, 900, 64),
        (120, 500, 64),
        (190, 77, 64),
        (190, 500, 64),
        (250, 170, 64),
        (120, 250, 72),
        (190, 180, 72),
        (120, 250, 96),
        (190, 180, 88),
        (60, 900, 128),
        (190, 150, 128),
        (120, 140, 160),
        (120, 100, 512),
    ],
)
def test_a_full_hopper(gpu, hopper, dtype, queries, keys, width):
    """The sizes suit different tile shapes. tests/c/variants.c forces each one."""
    heads = torch.cuda.get_device_properties().multi_processor_count
    q, k, v = normal(
        (7, heads, queries, width), *[(7, heads, keys, width)] * 2, dtype=dtype, device=gpu
    )
    mask = torch.rand(1, 1, queries, keys, device=gpu) < 0.7
    bias = torch.randn(1, heads, queries, keys, dtype=dtype, device=gpu)
    for overlay in ({}, {"mask": mask}, {"bias": bias}):
        assert_near(
            rapt.attention(q, k, v, **overlay, backend="hopper"),
            plain_attention(q, k, v, **overlay),
        )


@pytest.mark.parametrize("width", [64, 128])
def test_queries_that_overflow_the_cache(gpu, width):
    q, k, v = normal((3, 24, 9001, width), *[(3, 8, 77, width)] * 2, dtype=HALVES[0], device=gpu)
    assert_near(rapt.attention(q, k, v), plain_attention(q, k, v))


@pytest.mark.parametrize("width", [40, 64, 128])
@pytest.mark.parametrize("size", [1, 1e-20, 1e20])
def test_float_parts_keep_accuracy_and_range(gpu, hopper, width, size):
    q, k, v = normal((1, 8, 600, width), *[(1, 2, 16384, width)] * 2, device=gpu)
    q, k, v = q * size, k / size, v * size
    assert "bf16x3" in rapt.explain(q, k, v, backend="hopper").kernel
    exact = plain_attention(q, k, v)
    for backend in ("auto", "hopper"):
        assert relative_error(rapt.attention(q, k, v, backend=backend), exact) <= 2e-6


@pytest.mark.emulated
def test_a_short_sequence_is_batch_invariant(gpu):
    """By default, it alone would take a smaller tile than with padding."""
    q, k, v = normal(*[(2, 4, 200, 64)] * 3, dtype=HALVES[0], device=gpu)
    with rapt.options(batch_invariant=True):
        alone = rapt.attention(*(x[:1, :, :50] for x in (q, k, v)), causal=True)
        assert torch.equal(alone, rapt.attention(q, k, v, causal=True)[:1, :, :50])


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_forced_backend_overrides_the_costs(gpu, gpu_backend, dtype):
    q, k, v = normal(*[(2, 4, 50, 64)] * 3, dtype=dtype, device=gpu)
    assert rapt.explain(q, k, v, backend=gpu_backend).backend == gpu_backend
    assert_near(rapt.attention(q, k, v, backend=gpu_backend), plain_attention(q, k, v))


@pytest.mark.emulated
def test_calls_with_and_without_workspace_alternate(gpu):
    """On mma, only a mask over so many keys needs one."""
    q, k, v = normal((1, 4, 70, 64), *[(1, 4, 1100, 64)] * 2, dtype=torch.float16, device=gpu)
    mask = torch.rand(1, 1, 70, 1100, device=gpu) < 0.5
    assert rapt.explain(q, k, v, mask=mask, backend="mma").workspace_bytes
    for given_mask in (None, None, mask, mask, None, mask, None):
        assert_near(
            rapt.attention(q, k, v, mask=given_mask, backend="mma"),
            plain_attention(q, k, v, mask=given_mask),
        )
    with pytest.raises(ValueError, match="overlaps q"):
        rapt.attention(q, k, v, out=q)


def test_previous_call_does_not_change_the_plan(gpu):
    """On Hopper the large call could run without its workspace, with other bits."""
    small, large = normal((1, 1, 8, 64), (1, 2, 512, 64), dtype=torch.float32, device=gpu)
    rapt.attention(small, small, small)
    assert torch.equal(rapt.attention(large, large, large), rapt.attention(large, large, large))


@pytest.mark.emulated
def test_views_of_one_address(gpu, hopper):
    """Each has the same data pointer, so a remembered tensor map must not serve the next."""
    (x,) = normal((2, 4, 256, 64), dtype=torch.float16, device=gpu)
    for view in (x, x[:1], x[:, ::2], x[:, :2], x[:, :, :128], x[:, :, ::2], x[..., :32], x):
        out = rapt.attention(view, view, view, backend="hopper")
        assert_near(out, plain_attention(view, view, view))


def test_mask_changed_between_replays(gpu, gpu_backend):
    q, k, v = normal(*[(1, 4, 300, 64)] * 3, dtype=torch.float16, device=gpu)
    mask, graph = torch.ones(1, 1, 300, 300, dtype=torch.bool, device=gpu), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = rapt.attention(q, k, v, mask=mask, backend=gpu_backend)
    for diagonal in (50, -200):
        mask.tril_(diagonal)
        graph.replay()
        assert_near(out, plain_attention(q, k, v, mask=mask))


def test_mask_of_more_than_2_to_the_32_elements(gpu):
    q, k, v = normal(*[(1, 1, 66000, 8)] * 3, dtype=torch.float16, device=gpu)
    mask = torch.zeros(1, 1, 66000, 66000, dtype=torch.bool, device=gpu)
    mask[0, 0].fill_diagonal_(True)
    assert torch.equal(rapt.attention(q, k, v, mask=mask), v)


def test_numpy_and_out():
    q, k, v = normal(*[(1, 2, 20, 8)] * 3, dtype=torch.float16)
    out = np.empty((1, 2, 20, 8), np.float32)
    assert rapt.attention(q.numpy(), k.numpy(), v.numpy(), out=out) is out
    assert_near(torch.from_numpy(out), plain_attention(q, k, v))
    reversed_keys = rapt.attention(q.numpy(), k.numpy()[:, :, ::-1], v.numpy()[:, :, ::-1])
    assert_near(torch.from_numpy(reversed_keys), plain_attention(q, k, v))


def test_cupy(gpu):
    cupy = pytest.importorskip("cupy")
    q, k, v = normal((1, 4, 1, 64), *[(1, 2, 5000, 64)] * 2, dtype=torch.float16)
    with cupy.cuda.Stream():
        out = rapt.attention(*(cupy.asarray(x.numpy()) for x in (q, k, v))).get()
    assert_near(torch.from_numpy(out), plain_attention(q, k, v))


@pytest.mark.emulated
def test_lazily_negated_view(device):
    q, k, v = normal(*[(1, 2, 20, 8)] * 3, device=device)
    assert torch.equal(rapt.attention(q, k, torch._neg_view(v)), rapt.attention(q, k, -v))


@pytest.mark.emulated
def test_options_nest(device):
    (x,) = normal((1, 1, 40, 8), device=device)
    best = rapt.explain(x, x, x).backend
    with rapt.options(backend="reference"):
        assert rapt.explain(x, x, x).backend == "reference" != best
        assert rapt.explain(x, x, x, backend="auto").backend == best
        with rapt.options(precise=True):
            assert rapt.explain(x, x, x).backend == "reference"
    rapt.set_options(backend="reference")
    chosen = rapt.explain(x, x, x).backend
    rapt.set_options(backend="auto")
    assert chosen == "reference"


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("queries", "keys"), [(1, 100), (1, 2500), (5, 1300), (150, 700)])
def test_batch_invariance(device, dtype, queries, keys):
    q, k, v = normal((3, 8, 200, 64), *[(3, 2, 4000, 64)] * 2, dtype=dtype, device=device)
    lengths = torch.tensor([4000, keys, 17], device=device)
    with rapt.options(batch_invariant=True):
        alone = rapt.attention(q[1:2, :, :queries], k[1:2, :, :keys], v[1:2, :, :keys])
        assert torch.equal(rapt.attention(q[:, :, :queries], k, v, k_lengths=lengths)[1:2], alone)
        mask = torch.arange(4000, device=device) < lengths.view(3, 1, 1, 1)
        assert torch.equal(rapt.attention(q[:, :, :queries], k, v, mask=mask)[1:2], alone)
        packed = torch.cat([q[:1], q[1:2, :, :queries], q[2:, :, :1]], 2)
        offsets = torch.tensor([0, 200, 200 + queries, 201 + queries], device=device)
        assert torch.equal(
            rapt.attention(packed, k, v, q_offsets=offsets, k_lengths=lengths)[:, :, 200:-1], alone
        )
    assert_near(alone, plain_attention(q[1:2, :, :queries], k[1:2, :, :keys], v[1:2, :, :keys]))


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("dtype", "width", "keywords"),
    [
        (torch.bfloat16, 128, {}),
        (torch.float16, 64, {"window": (150, None), "softcap": 20.0}),
        (torch.float32, 32, {}),
        (torch.bfloat16, 20, {}),
        (torch.float8_e4m3fn, 64, {"v_scale": 0.5}),
    ],
)
def test_a_token_has_the_same_bits_decoded_or_prefilled(device, dtype, width, keywords):
    q_dtype = torch.bfloat16 if dtype.itemsize == 1 else dtype
    q, k, v = normal((1, 4, 260, width), *[(1, 1, 260, width)] * 2, dtype=q_dtype, device=device)
    q, k, v = 4 * q, k.to(dtype), v.to(dtype)
    attend = partial(
        rapt.attention, causal="bottom_right", batch_invariant=True, return_lse=True, **keywords
    )
    whole = attend(q, k, v)
    chunks = [(0, 1), (1, 7), (7, 127), (127, 128), (128, 129), (129, 259), (259, 260)]
    apart = [attend(q[:, :, a:b], k[:, :, :b], v[:, :, :b]) for a, b in chunks]
    offsets = torch.tensor([0, *(end for _, end in chunks)], device=device)
    pages = torch.zeros(len(chunks), 1, dtype=torch.int32, device=device)
    together = attend(q, k, v, q_offsets=offsets, k_lengths=offsets[1:], pages=pages)
    for i, expected in enumerate(whole):
        assert torch.equal(torch.cat([result[i] for result in apart], 2), expected)
        assert torch.equal(together[i], expected)
