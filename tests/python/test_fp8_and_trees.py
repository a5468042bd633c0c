"""FP8 caches and tree masks, on every route that a call can take."""

from functools import partial

import numpy as np
import pytest
import torch

import rapt
from plain import HALVES, assert_near, normal, plain_attention, relative_error
from rapt import _operators

FP8 = torch.float8_e4m3fn


def fp8_normal(*shapes, device="cpu"):
    return [x.to(FP8) for x in normal(*shapes, device=device)]


def dequantised(cache, scale):
    scale = torch.as_tensor(scale, device=cache.device).float()
    return cache.double() * scale[..., None, None]


def random_trees(sequences, size, device="cpu"):
    """Each node sees itself and its ancestors."""
    trees = torch.eye(size, dtype=torch.bool).repeat(sequences, 1, 1)
    for tree in trees:
        for node in range(1, size):
            tree[node] |= tree[torch.randint(node, ()).item()]
    return trees.to(device)


def dense_mask(trees, keys):
    earlier = trees.new_ones(*trees.shape[:-1], keys - trees.shape[-1])
    return torch.cat([earlier, trees], -1).unsqueeze(-3)


def small_call(device="cpu"):
    """q, k, v, k_scale, v_scale and tree_mask."""
    (q,) = normal((2, 4, 3, 32), dtype=torch.bfloat16, device=device)
    scales = torch.rand(2, 2, 2, device=device) + 0.5
    caches = fp8_normal(*[(2, 2, 20, 32)] * 2, device=device)
    return q, *caches, *scales, random_trees(2, 3, device)


def attend(q, k, v, k_scale, v_scale, tree_mask, **more):
    return rapt.attention(q, k, v, k_scale=k_scale, v_scale=v_scale, tree_mask=tree_mask, **more)


def expected_of(q, k, v, k_scale, v_scale, tree_mask, **more):
    caches = dequantised(k, k_scale), dequantised(v, v_scale)
    return plain_attention(q, *caches, mask=dense_mask(tree_mask, k.shape[2]), **more)


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("group", "queries", "width"),
    [(1, 1, 128), (4, 1, 128), (7, 1, 64), (4, 4, 64), (4, 2, 40), (2, 70, 64)],
)
def test_accuracy_on_the_dequantised_cache(device, dtype, group, queries, width):
    (q,) = normal((2, 2 * group, queries, width), dtype=dtype, device=device)
    k_scale, v_scale = (torch.rand(2, 2, device=device) + 1) / 100, 0.03
    k, v = normal(*[(2, 2, 300, width)] * 2, device=device)
    k, v = (k / k_scale[..., None, None]).clamp(-448, 448).to(FP8), (v / v_scale).to(FP8)
    caches = dequantised(k, k_scale), dequantised(v, v_scale)
    expected, expected_lse = plain_attention(q, *caches, causal="bottom_right", return_lse=True)
    rounding = relative_error(expected.to(dtype), expected)
    call = partial(attend, q, k, v, k_scale, v_scale, None, causal="bottom_right")
    out, lse = call(return_lse=True)
    assert relative_error(out, expected) <= 1.5 * rounding
    assert relative_error(call(precise=True), expected) <= 1.03 * rounding
    assert_near(lse, expected_lse)
    assert rapt.explain(q, k, v, k_scale=k_scale, v_scale=v_scale).backend != "reference"


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("queries", "step"), [(1, 1), (8, 1), (40, 1), (1, 2)])
def test_every_code_is_read(device, dtype, queries, step):
    """With a single key, the output is its value and the LSE its product with the query."""
    codes = torch.arange(256, dtype=torch.uint8, device=device)
    numbers = codes.view(FP8).float()
    v = codes.repeat_interleave(step).view(FP8).view(1, 4, 1, -1)[..., ::step]
    q = torch.zeros(1, 4, queries, 64, dtype=dtype, device=device)
    out = rapt.attention(q, q[:, :, :1].to(FP8), v).float()
    same = partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)
    same(out, numbers.view(1, 4, 1, 64).expand_as(out))

    k = codes.diag().view(256, 8, 32).amax(1).repeat_interleave(step, -1)
    k = k.view(FP8).view(1, 256, 1, -1)[..., ::step]
    q = torch.ones(1, 256, queries, 32, dtype=dtype, device=device)
    _, lse = rapt.attention(q, k, k, scale=1.0, return_lse=True)
    same(lse, numbers.view(1, 256, 1).expand_as(lse), rtol=1e-6)


@pytest.mark.emulated
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("size", [2.0**-90, 2.0**-30, 2.0**30, 2.0**90])
def test_bf16_queries_beyond_the_range_of_fp16(device, queries, size):
    (q,) = normal((1, 4, queries, 64), dtype=torch.bfloat16, device=device)
    k, v = fp8_normal(*[(1, 2, 150, 64)] * 2, device=device)
    expected = plain_attention(q, k, v)
    assert_near(rapt.attention(q * size, k, v, k_scale=1 / size), expected)
    assert_near(rapt.attention(q * size, k, v, scale=0.125 / size), expected)


@pytest.mark.emulated
@pytest.mark.parametrize("queries", [1, 3, 30])
def test_layout_changes_no_bit(device, queries):
    (q,) = normal((2, 4, queries, 64), dtype=torch.float16, device=device)
    (rows,) = fp8_normal((14, 2, 16, 128), device=device)  # vLLM's: K and V halve each row
    pages = torch.randperm(14, device=device).view(2, 7)
    lengths = torch.tensor([100, 37], device=device)
    rows.view(torch.uint8)[pages[1, 2], :, 5:] = 0x7F  # NaN, after the last key
    call = partial(rapt.attention, q, pages=pages, k_lengths=lengths, k_scale=0.5, v_scale=3)
    k, v = (x.contiguous() for x in rows.chunk(2, -1))
    out = call(k, v)
    for i, length in enumerate(lengths.tolist()):
        own = [x.float()[pages[i]].transpose(0, 1).flatten(1, 2)[None, :, :length] for x in (k, v)]
        assert_near(out[i : i + 1], plain_attention(q[i : i + 1], own[0] * 0.5, own[1] * 3))
    shifted = rows.new_empty(rows.numel() + 1)[1:].view_as(rows).copy_(rows)
    for layout in (rows, shifted, rows.mT.contiguous().mT):
        assert torch.equal(call(*layout.chunk(2, -1)), out)


@pytest.mark.emulated
@pytest.mark.parametrize("shape", [(), (1,), (2,), (2, 1), (2, 2)])
def test_scales_broadcast_and_combine_with_score_mods(device, shape):
    q, k, v, _, _, trees = small_call(device)
    call = q, k, v, *(torch.rand(2, *shape, device=device) + 0.5), trees
    alibi, sinks = torch.rand(2, 4, device=device)
    more = {"softcap": 2.0, "alibi": alibi, "sinks": sinks, "window": (9, None)}
    assert_near(attend(*call, **more), expected_of(*call, **more))


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("causal", [False, "bottom_right"])
@pytest.mark.parametrize(("size", "keys"), [(1, 9), (4, 98), (13, 13), (40, 210)])
def test_tree_is_the_same_dense_mask(device, dtype, causal, size, keys):
    q, k, v = normal((2, 4, size, 32), *[(2, 2, keys, 32)] * 2, dtype=dtype, device=device)
    scattered = torch.rand(size, size, device=device) > 0.5
    for trees in (random_trees(2, size, device), scattered.mT):
        expected = plain_attention(q, k, v, mask=dense_mask(trees, keys), causal=causal)
        assert_near(rapt.attention(q, k, v, tree_mask=trees, causal=causal), expected)
    assert rapt.explain(q, k, v, tree_mask=trees).backend != "reference"


@pytest.mark.emulated
def test_trees_of_several_sizes_beside_a_prefill(device):
    counts, lengths, trees = [6, 3, 40, 1], [50, 97, 60, 20], random_trees(4, 6, device)
    q, k, v = normal((1, 4, 50, 32), *[(4, 2, 100, 32)] * 2, dtype=torch.float16, device=device)
    out = rapt.attention(
        q,
        k,
        v,
        q_offsets=torch.tensor([0, *counts], device=device).cumsum(0),
        k_lengths=torch.tensor(lengths, device=device),
        tree_mask=trees,
        causal="bottom_right",
    )
    for i, (own, found) in enumerate(zip(q.split(counts, 2), out.split(counts, 2), strict=True)):
        n, keys = counts[i], lengths[i]
        mask = dense_mask(trees[i, :n, :n], keys) if n <= 6 else None
        caches = (x[i : i + 1, :, :keys] for x in (k, v))
        assert_near(found, plain_attention(own, *caches, mask=mask, causal="bottom_right"))


def test_captured_step_follows_its_inputs(gpu):
    q, k, v, k_scale, v_scale, trees = call = small_call(gpu)
    (new,) = normal((2, 2, 3, 32), dtype=q.dtype, device=gpu)
    slots = torch.full((2, 3), -1, device=gpu)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        rapt.append(k, v, new, new, slots=slots, k_scale=k_scale, v_scale=v_scale)
        out = attend(*call)
    slots.copy_(torch.tensor([[17, 18, 19], [37, 38, 39]]))
    k_scale *= 2
    trees.copy_(torch.eye(3))
    graph.replay()
    assert torch.equal(k[:, :, 17:].float(), (new / k_scale[..., None, None]).to(FP8).float())
    assert_near(out, expected_of(*call))


def test_numpy_arrays():
    ml_dtypes = pytest.importorskip("ml_dtypes")
    q, k, v, k_scale, _, trees = small_call()
    caches = [x.view(torch.uint8).numpy().view(ml_dtypes.float8_e4m3fn) for x in (k, v)]
    rest = k_scale.numpy(), np.float32(2), trees.numpy()
    out = attend(q.half().numpy(), *caches, *rest)
    assert torch.equal(torch.from_numpy(out), attend(q.half(), k, v, k_scale, 2, trees))
    new = np.full((1, 2, 1, 32), 3, np.float32)
    assert rapt.append(*caches, new, new, slots=np.array([21]), k_scale=2) is None
    assert (k[1, :, 1].float() == 1.5).all() and (v[1, :, 1].float() == 3).all()
    with pytest.raises(ValueError, match=r"^k has dtype float8_e5m2"):
        rapt.attention(q.half().numpy(), *(x.view(ml_dtypes.float8_e5m2) for x in caches))


@pytest.mark.parametrize("k_scale", [None, 0.3])
def test_compiled(device, k_scale):
    call = list(small_call(device))
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    for factor in (1, 2, 3):  # a number that changes becomes symbolic
        call[3] = k_scale * factor if k_scale else call[3] * factor
        assert torch.equal(compiled(*call), attend(*call))
    assert_near(compiled(*call), expected_of(*call))


def test_operator_takes_its_first_arguments_alone():
    q, k, v = normal(*[(1, 2, 3, 8)] * 3)
    rest = [None] * (len(_operators.FIELDS) - 3)
    assert_near(torch.ops.rapt.attention(False, False, q, k, v, *rest)[0], plain_attention(q, k, v))


def test_meta_tensors_are_checked():
    q, k, v, k_scale, v_scale, trees = (x.to("meta") for x in small_call())
    assert attend(q, k, v, k_scale, 2.0, trees).shape == q.shape
    with pytest.raises(ValueError, match=r"^tree_mask has shape"):
        attend(q, k, v, k_scale, v_scale, trees[:, :2])
    with pytest.raises(ValueError, match=r"^k has dtype torch.float8_e5m2"):
        rapt.attention(q, k.to(torch.float8_e5m2), v)


@pytest.mark.parametrize("paged", [False, True])  # which folds the samples into the heads
@pytest.mark.parametrize("mapped", [[0], [1, 2], [3], [4], [5], range(6)])
def test_vmap(device, paged, mapped):
    def sample():
        q, k, v, k_scale, v_scale, trees = small_call(device)
        return q, k, v, k_scale, v_scale[0], trees

    shared, others = sample(), [sample() for _ in range(3)]
    samples = [[(x if i in mapped else shared)[i] for i in range(6)] for x in others]
    inputs = [torch.stack([x[i] for x in samples]) if i in mapped else shared[i] for i in range(6)]
    dims = tuple(0 if i in mapped else None for i in range(6))
    pages = torch.arange(2, device=device)[:, None] if paged else None
    outs = torch.vmap(partial(attend, pages=pages), dims)(*inputs)
    for out, call in zip(outs, samples, strict=True):
        assert_near(out, expected_of(*call))


def test_autocast_leaves_the_call_alone(device):
    call = small_call(device)
    with torch.autocast(device, torch.float16):
        out = attend(*call)
    assert torch.equal(out, attend(*call))


def eagerly(function, x):
    return function(x.clone().requires_grad_())


def under_grad(function, x):
    return torch.func.grad(lambda x: function(x).sum())(x)


def under_grad_of_vmap(function, x):
    return under_grad(torch.vmap(function), x[None])


@pytest.mark.parametrize("route", [eagerly, under_grad, under_grad_of_vmap])
def test_gradients_are_refused_by_name(route):
    q, k, v, scale, _, trees = small_call()
    wide = k.to(q.dtype), v.to(q.dtype)
    for function, x, words in (
        (lambda x: rapt.attention(x, k, v), q, "k has dtype float8_e4m3fn, and q requires"),
        (lambda x: rapt.attention(x, *wide, tree_mask=trees), q, "tree_mask is given, and q"),
        (lambda x: rapt.attention(q, k, v, k_scale=x), scale, "k_scale requires a gradient"),
        (lambda x: rapt.attention(q, k, v, v_scale=x), scale, "v_scale requires a gradient"),
    ):
        with pytest.raises(NotImplementedError, match=words):
            route(function, x)
        with pytest.raises(NotImplementedError, match="forward-mode"):
            torch.func.jvp(function, (x,), (x,))


def test_call_is_served_where_no_gradient_is_needed():
    q, *rest = small_call()
    pages, expected = torch.arange(2)[:, None], attend(q, *rest)
    found = torch.func.grad(lambda x: (x * attend(q, *rest, pages=pages)).sum())(q)
    assert_near(found, expected)
    with torch.no_grad():
        assert torch.equal(attend(q.requires_grad_(), *rest), expected)
    with pytest.raises(NotImplementedError, match="FP8 cache"):
        rapt.explain(q, *rest[:2])


@pytest.mark.parametrize("name", ["float8_e5m2", "float8_e4m3fnuz", "int8", "uint8"])
def test_other_8_bit_types_are_named(device, name):
    q, k, v, *_ = small_call(device)
    other, new = k.view(getattr(torch, name)), q[:, :2]
    with pytest.raises(ValueError, match=f"^k has dtype torch.{name};"):
        rapt.attention(q, other, other)
    with pytest.raises(ValueError, match=f"^v_cache has dtype torch.{name};"):
        rapt.append(v, other, new, new, torch.zeros(2, dtype=torch.int32, device=device))


@pytest.mark.parametrize("function", [rapt.attention, rapt.explain])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"k_scale": 0}, "k_scale is 0; expected a positive"),
        ({"v_scale": -1.0}, "v_scale is -1.0; expected a positive"),
        ({"k_scale": torch.nan}, "k_scale is nan"),
        ({"k_scale": torch.inf}, "k_scale is inf"),
        ({"v_scale": 1e-60}, "v_scale is 1e-60"),
        ({"k_scale": torch.ones(4)}, r"k_scale has shape \(4\)"),
        ({"v_scale": torch.ones(2, 2, 1)}, "v_scale has shape"),
        ({"k_scale": torch.ones(2).half()}, "k_scale has dtype float16"),
        ({"tree_mask": torch.ones(3, 3)}, "tree_mask has dtype float32"),
        ({"tree_mask": torch.ones(3).bool()}, "tree_mask has rank 1"),
        ({"tree_mask": torch.ones(4, 4).bool()}, "tree_mask has shape"),
        ({"q": torch.ones(2, 4, 3, 32)}, "k has dtype float8_e4m3fn"),
        ({"q": torch.ones(2, 4, 3, 32).to(FP8)}, "q has dtype float8_e4m3fn"),
        ({"v": torch.ones(2, 2, 20, 32).bfloat16()}, "v has dtype bfloat16"),
        (
            {"v_scale": 2} | dict.fromkeys("kv", torch.ones(2, 2, 20, 32).bfloat16()),
            "v_scale is given for a cache of bfloat16",
        ),
    ],
)
def test_errors(function, change, words):
    with pytest.raises(ValueError, match=f"^{words}"):
        function(**dict(zip("qkv", small_call(), strict=False)) | change)
