"""Attention written out with PyTorch's operators, and helpers that compare against it."""

import torch

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
TOLERANCE = {
    torch.float16: 1.5e-3,
    torch.bfloat16: 1.2e-2,
    torch.float32: 4e-6,
    torch.float64: 1e-10,
}
# A tolerance is about 7 roundings, and a kernel makes about 2. A row may be further off than the
# whole: its terms can be several times a typical row's, and its few errors need not average out.
WORST_ROW = 8


def normal(*shapes, dtype=torch.float32, device="cpu", grad=False):
    return [torch.randn(shape, device=device).to(dtype).requires_grad_(grad) for shape in shapes]


def grouped_product(x, shared):
    """Consecutive heads of x multiply one head of `shared`, which is not copied for them."""
    heads, rows = x.shape[1:3]
    groups = shared.shape[1], heads // shared.shape[1]
    product = x.unflatten(1, groups).flatten(2, 3) @ shared.double()
    return product.unflatten(2, (groups[1], rows)).flatten(1, 2)


def plain_attention(
    q,
    k,
    v,
    *,
    mask=None,
    bias=None,
    causal=False,
    window=(None, None),
    scale=None,
    softcap=None,
    alibi=None,
    sinks=None,
    return_lse=False,
):
    """In float64, on (batch, heads, length, width)."""
    scores = grouped_product(q.double(), k.mT) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    queries, keys = scores.shape[-2:]
    shift = 0 if causal in ("top_left", True) else keys - queries
    ahead = (
        torch.arange(keys, device=q.device)
        - torch.arange(queries, device=q.device)[:, None]
        - shift
    )
    if bias is not None:
        scores = scores + bias
    if alibi is not None:
        scores = scores - alibi[..., None, None].double() * ahead.abs()
    left, right = (torch.inf if side is None else side for side in window)
    visible = (ahead >= -left) & (ahead <= (0 if causal else right)) & (scores != -torch.inf)
    if mask is not None:
        visible = visible & mask
    scores = scores.masked_fill(~visible, -1e300)
    if sinks is not None:
        scores = torch.cat(
            [scores, sinks.double().view(-1, 1, 1).expand(*scores.shape[:-1], 1)], -1
        )
    out = grouped_product(scores.softmax(-1)[..., :keys] * visible, v)
    if not return_lse:
        return out
    lse = scores.logsumexp(-1)
    return out, lse.masked_fill(lse < -1e299, -torch.inf)


def relative_error(actual, expected):
    return (
        (actual.double() - expected.double()).norm() / expected.double().norm().clamp_min(1e-30)
    ).item()


def worst_row_error(actual, expected):
    """The largest error of a row, relative to its own norm or, if that is less, a typical row's.

    Rounding errors follow the terms of a sum and not the sum. A row that cancels, as dQ of a causal
    call's first rows does, has terms like any other's. Rows of exact zeros are not typical.
    """
    if not expected.numel():
        return 0.0
    norms = expected.double().norm(dim=-1)
    typical = norms.norm() / norms.count_nonzero().clamp_min(1).sqrt()
    errors = (actual.double() - expected.double()).norm(dim=-1)
    return (errors / norms.maximum(typical).clamp_min(1e-30)).max().item()


def assert_near(actual, expected, dtype=None, factor=1):
    tolerance = factor * TOLERANCE[dtype or actual.dtype]
    assert actual.shape == expected.shape
    assert relative_error(actual, expected) <= tolerance
    assert worst_row_error(actual, expected) <= WORST_ROW * tolerance


def assert_same_gradients(actual, expected, inputs, dtype=None, factor=1):
    """Compares two outputs, and then their gradients for one random direction."""
    assert_near(actual, expected, dtype, factor)
    direction = torch.randn_like(actual)
    found = torch.autograd.grad(actual, inputs, direction)
    wanted = torch.autograd.grad(expected, inputs, direction.to(expected.dtype))
    for one, other in zip(found, wanted, strict=True):
        assert_near(one, other, dtype or actual.dtype, factor)
