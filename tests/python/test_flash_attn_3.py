"""FlashAttention-3's functions. Arguments go by position, as their order is what differs."""

import inspect

import pytest
import torch

from plain import assert_near, assert_same_gradients, normal, plain_attention
from rapt import flash_attn_3

NO_DESCALES = (None, None, None)
OPTIONS = {"scale": 0.4, "causal": "bottom_right", "window": (5, None), "softcap": 2.0}
UNSERVED = ["qv", "q_descale", "k_descale", "v_descale", "attention_chunk", "seqused_q"]
UNSERVED_WITH_A_CACHE = ["cu_seqlens_q", "cu_seqlens_k_new", "rotary_seqlens"]


def plain(*inputs):
    out, lse = plain_attention(*(x.transpose(1, 2) for x in inputs), return_lse=True, **OPTIONS)
    return out.transpose(1, 2), lse


def test_dense(device):
    inputs = normal((2, 12, 4, 16), (2, 9, 2, 16), (2, 9, 2, 16), device=device, grad=True)
    arguments = (0.4, True, None, *NO_DESCALES, (5, -1), 0, 2.0, 1, None, True, 0, True)
    out, lse = flash_attn_3.flash_attn_func(*inputs, *arguments)
    assert_same_gradients(out, plain(*inputs)[0], inputs)
    assert_near(lse[..., 3:], plain(*inputs)[1][..., 3:])
    assert (lse[..., :3] == -torch.inf).all()


def test_packed_inputs(device):
    (x,) = normal((2, 12, 6, 16), device=device)
    arguments = (0.4, True, *NO_DESCALES, (5, -1), 0, 2.0, False)
    function = flash_attn_3.flash_attn_qkvpacked_func
    assert_near(function(x.unflatten(2, (3, 2)), *arguments), plain(*x.chunk(3, 2))[0])
    assert_near(function(x, *arguments, 4), plain(*x.split([4, 1, 1], 2))[0])
    with pytest.raises(ValueError, match="num_heads_q is None"):
        function(x)


def test_varlen_with_unused_keys(device):
    q, k, v = normal((10, 2, 16), (20, 1, 16), (20, 1, 16), device=device)
    rows, keys, used = (torch.tensor(x, device=device) for x in ([0, 3, 10], [0, 8, 20], [8, 9]))
    arguments = (7, 12, None, used, 0.4, True, None, *NO_DESCALES, (5, -1), 0, 2.0, 1, None, False)
    out, lse = flash_attn_3.flash_attn_varlen_func(q, k, v, rows, keys, *arguments, 0, True)
    expected = plain(q[None, 3:], k[None, 8:17], v[None, 8:17])
    assert_near(out[3:], expected[0][0])
    assert_near(lse[:, 3:], expected[1][0])


def test_a_paged_cache(device):
    q, k, v = normal((1, 2, 2, 16), (1, 8, 1, 16), (1, 8, 1, 16), device=device)
    caches = [x.view(2, 4, 1, 16).flip(0) for x in (k, v)]
    caches[0][0, 2:] = caches[1][0, 2:] = torch.nan
    pages = torch.tensor([[1, 0]], device=device)
    cache = (k[:, 6:], v[:, 6:], None, None, None, 6, None, None, pages, None, None, None, None)
    arguments = (*NO_DESCALES, 0.4, True, (5, -1), 0, 2.0, True, None, 0, None, 0, True)
    found = flash_attn_3.flash_attn_with_kvcache(q, *caches, *cache, *arguments)
    for pair in zip(found, plain(q, k, v), strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("name", flash_attn_3.__all__)
def test_what_is_not_served_is_refused(name):
    function = getattr(flash_attn_3, name)
    parameters = inspect.signature(function).parameters.values()
    needed = [None for x in parameters if x.default is x.empty]
    for x in parameters:
        if x.name in UNSERVED + UNSERVED_WITH_A_CACHE and x.default is not x.empty:
            with pytest.raises(ValueError, match=f"^{x.name} is"):
                function(*needed, **{x.name: 1})
