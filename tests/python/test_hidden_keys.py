"""A key that no query sees may hold anything, and so may a page number that none reaches."""

import pytest
import torch

import rapt
from plain import assert_near, normal, plain_attention

BATCH, HEADS, KV_HEADS = 2, 4, 2
SHAPES = {  # queries, keys and width
    "decode": (1, 800, 64),
    "draft": (4, 800, 128),
    "draft-odd-width": (3, 208, 40),
    "prefill": (150, 336, 64),
}
HIDINGS = (
    "mask",
    "bias",
    "mask-or-bias",
    "top-left",
    "window",
    "mask-or-causal",
    "bias-or-window",
    "mask-or-lengths",
)
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def keywords_for(hiding, queries, keys, device):
    """In "a-or-b", some keys need both to be hidden from every query."""
    shape = (BATCH, HEADS, queries, keys)
    chosen = torch.rand(BATCH, KV_HEADS, 1, keys, device=device) < 0.3
    chosen[..., -2] = True
    hides = chosen.repeat_interleave(HEADS // KV_HEADS, 1) | (torch.rand(shape).to(device) < 0.2)
    half = torch.rand(shape, device=device) < 0.5
    key = torch.arange(keys, device=device)
    ahead = key - torch.arange(keys - queries, keys, device=device)[:, None]
    lengths = torch.tensor([keys - 1, keys // 2], dtype=torch.int32, device=device)

    def bias(hidden):
        return torch.randn(shape, device=device).masked_fill(hidden, -torch.inf)

    return {
        "mask": lambda: {"mask": ~hides},
        "bias": lambda: {"bias": bias(hides), "softcap": 20.0},
        "mask-or-bias": lambda: {"mask": ~(hides & half), "bias": bias(hides & ~half)},
        "top-left": lambda: {"causal": "top_left"},
        "window": lambda: {"window": (37, 0)},
        "mask-or-causal": lambda: {"mask": ~hides | (ahead > 0), "causal": "bottom_right"},
        "bias-or-window": lambda: {"bias": bias(hides & (ahead.abs() <= 21)), "window": (21, 21)},
        "mask-or-lengths": lambda: {"mask": ~hides, "k_lengths": lengths},
    }[hiding]()


def for_plain_attention(keywords, keys):
    """Lengths become part of the mask."""
    keywords = dict(keywords)
    if (lengths := keywords.pop("k_lengths", None)) is not None:
        used = torch.arange(keys, device=lengths.device) < lengths.view(-1, 1, 1, 1)
        keywords["mask"] = keywords["mask"] & used
    return keywords


def visible_pairs(keywords, queries, keys, device):
    """(batch, heads, queries, keys), where a score has a gradient."""
    q, k = (torch.zeros(BATCH, HEADS, n, 1, device=device) for n in (queries, keys))
    probe = torch.zeros(BATCH, HEADS, queries, keys, device=device, requires_grad=True)
    keywords = for_plain_attention(keywords, keys)
    keywords["bias"] = keywords.get("bias", 0) + probe
    lse = plain_attention(q, k, k, **keywords, return_lse=True)[1]
    return torch.autograd.grad(lse, probe, torch.ones_like(lse))[0] > 0


def hidden_keys(keywords, queries, keys, device):
    """(batch, K/V heads, keys)"""
    seen = visible_pairs(keywords, queries, keys, device).view(BATCH, KV_HEADS, -1, keys).any(2)
    assert not seen.all()
    return ~seen


def poisoned(x, hidden):
    """A hidden row is all NaN, or has one NaN or infinity."""
    poisons = torch.tensor([torch.nan, torch.inf, -torch.inf], dtype=x.dtype, device=x.device)
    rows = (*hidden.shape, 1)
    column = torch.randint(x.shape[-1], rows, device=x.device)
    is_whole = torch.rand(rows, device=x.device) < 0.3
    one = x.scatter(-1, column, poisons[torch.randint(3, rows, device=x.device)])
    return torch.where(hidden[..., None], one.masked_fill(is_whole, torch.nan), x)


def results_of(q, k, v, direction, **keywords):
    """The output and LSE of a plain call and of a tracked one, and then the gradients."""
    untracked = rapt.attention(q, k, v, return_lse=True, **keywords)
    inputs = {"q": q, "k": k, "v": v, "bias": keywords.get("bias")}
    inputs = {name: x.detach().requires_grad_() for name, x in inputs.items() if x is not None}
    out, lse = rapt.attention(**keywords | inputs, return_lse=True, deterministic=True)
    gradients = torch.autograd.grad(out, list(inputs.values()), direction)
    names = ("out", "lse", "tracked out", "tracked lse", *(f"d_{name}" for name in inputs))
    return dict(zip(names, (*untracked, out, lse, *gradients), strict=True))


def assert_same_bits(found, wanted):
    assert [name for name in wanted if not torch.equal(found[name], wanted[name])] == []


def inputs_for(shape, dtype, device):
    queries, keys, width = shape
    q_shape, k_shape = (BATCH, HEADS, queries, width), (BATCH, KV_HEADS, keys, width)
    return normal(q_shape, k_shape, k_shape, q_shape, dtype=dtype, device=device)


def check_hidden_keys(hiding, shape, dtype, device, **options):
    q, k, v, direction = inputs_for(shape, dtype, device)
    keywords = keywords_for(hiding, *shape[:2], device)
    hidden = hidden_keys(keywords, *shape[:2], device)
    clean = results_of(q, k, v, direction, **keywords, **options)
    found = results_of(
        q, poisoned(k, hidden), poisoned(v, hidden), direction, **keywords, **options
    )
    assert_same_bits(found, clean)
    assert not found["d_k"][hidden].any() and not found["d_v"][hidden].any()
    assert_near(found["out"], plain_attention(q, k, v, **for_plain_attention(keywords, shape[1])))


@each_dtype
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("hiding", HIDINGS)
def test_hidden_keys_change_no_bits(device, hiding, shape, dtype):
    check_hidden_keys(hiding, SHAPES[shape], dtype, device)


@pytest.mark.parametrize("hiding", HIDINGS)
def test_hidden_keys_on_the_reference(device, hiding):
    check_hidden_keys(hiding, (5, 64, 8), torch.float32, device, backend="reference")


@each_dtype
def test_hidden_keys_of_packed_sequences(device, dtype):
    """A key's mask is True for the other sequences' queries, which do not count."""
    q, k, v, direction = (x[:1] for x in inputs_for((75, 300, 64), dtype, device))
    q_offsets, k_offsets = torch.tensor([[0, 2, 72, 75], [0, 110, 250, 300]], device=device).int()
    of_query, of_key = (
        torch.bucketize(torch.arange(n, device=device), offsets, right=True)
        for n, offsets in ((75, q_offsets), (300, k_offsets))
    )
    hidden = torch.rand(1, KV_HEADS, 300, device=device) < 0.3
    mask = ~hidden.repeat_interleave(HEADS // KV_HEADS, 1)[:, :, None]
    mask = mask | (of_query[:, None] != of_key)
    keywords = {"mask": mask, "q_offsets": q_offsets, "k_offsets": k_offsets}
    found = results_of(q, poisoned(k, hidden), poisoned(v, hidden), direction, **keywords)
    assert_same_bits(found, results_of(q, k, v, direction, **keywords))


def test_a_mask_of_two_rows(device):
    q, k, v = normal(*[(1, 1, 2, 8)] * 3, device=device)
    v[:, :, 1] = torch.nan
    mask = torch.tensor([[[[True, False], [True, False]]]], device=device)
    assert_near(rapt.attention(q, k, v, mask=mask), v[:, :, [0, 0]])


@each_dtype
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("query", [0, -1])
def test_a_key_that_one_query_sees_is_not_hidden(device, query, shape, dtype):
    """The key is at the very edge of that query's window."""
    q, k, v, _ = inputs_for(SHAPES[shape], dtype, device)
    queries, keys, _ = SHAPES[shape]
    key = keys - 1 if query else keys - queries - 20
    mask = torch.ones(BATCH, HEADS, queries, keys, dtype=torch.bool, device=device)
    mask[:, :-1, :, key] = False
    v[:, :, key, 3] = torch.nan
    out = rapt.attention(q, k, v, mask=mask, window=(20, 0))
    assert out[:, -1, query, 3].isnan().all() and not out[:, : HEADS // KV_HEADS].isnan().any()


@each_dtype
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("hiding", ["top-left", "window", "bias-or-window"])
def test_pages_that_no_query_reaches(device, hiding, shape, dtype):
    (queries, keys, _), size = SHAPES[shape], 16
    q, k, v, direction = inputs_for(SHAPES[shape], dtype, device)
    keywords = keywords_for(hiding, queries, keys, device)
    hidden = hidden_keys(keywords, queries, keys, device)
    bounds = {name: value for name, value in keywords.items() if name != "bias"}
    unreached = hidden_keys(bounds, queries, keys, device)[:, 0].view(BATCH, -1, size).all(-1)
    order = torch.randperm(unreached.numel(), device=device)
    pages = order.argsort().view(BATCH, -1).int()
    nonsense = torch.tensor([-1, 2**31 - 1, pages.numel()], dtype=torch.int32, device=device)

    def paged(x):
        """The memory on either side of the pool holds NaN."""
        pool = x.unflatten(2, (-1, size)).transpose(1, 2).flatten(0, 1)[order]
        guard = torch.full_like(pool[:1], torch.nan)
        return torch.cat([guard, pool, guard])[1:-1]

    clean = results_of(q, paged(k), paged(v), direction, pages=pages, **keywords)
    assert_near(clean["out"], plain_attention(q, k, v, **keywords))
    pages = torch.where(unreached, nonsense[pages.long() % 3], pages)
    k, v = (paged(poisoned(x, hidden)) for x in (k, v))
    assert_same_bits(results_of(q, k, v, direction, pages=pages, **keywords), clean)
