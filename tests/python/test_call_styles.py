"""The functions of flash-attn and xformers."""

import pytest
import torch

import rapt
import rapt.xformers as xops
from plain import assert_near, assert_same_gradients, normal, plain_attention
from rapt import flash_attn
from test_caches import rotate

pytestmark = pytest.mark.emulated


def plain(*tensors, **keywords):
    return plain_attention(*(x.transpose(1, 2) for x in tensors), **keywords).transpose(1, 2)


def test_flash_attn_func(device):
    q, kv = normal((2, 50, 4, 32), (2, 40, 2, 2, 32), dtype=torch.float16, device=device, grad=True)
    slopes = torch.rand(4, device=device) / 10
    out, lse, _ = flash_attn.flash_attn_kvpacked_func(
        q, kv, 0.0, 0.2, True, (9, -1), 8.0, slopes, return_attn_probs=True
    )
    assert_same_gradients(
        out,
        plain(
            q,
            *kv.unbind(2),
            scale=0.2,
            causal="bottom_right",
            window=(9, None),
            softcap=8.0,
            alibi=slopes,
        ),
        [q, kv],
    )
    assert (
        lse.shape == (2, 4, 50)
        and (lse[..., :10] == torch.inf).all()
        and lse[..., 10:].isfinite().all()
    )


def test_flash_attn_varlen(device):
    (qkv,) = normal((100, 3, 2, 32), dtype=torch.float16, device=device, grad=True)
    offsets = torch.tensor([0, 30, 100], dtype=torch.int32, device=device)
    out = flash_attn.flash_attn_varlen_qkvpacked_func(qkv, offsets, 70, causal=True)
    parts = [
        flash_attn.flash_attn_qkvpacked_func(x[None], causal=True)[0] for x in qkv.split([30, 70])
    ]
    assert_same_gradients(out, torch.cat(parts), [qkv])
    q, k, v = qkv.detach().unbind(1)
    table = torch.tensor([[0, 1, 2, -1, -1, -1, -1], [3, 4, 5, 6, 7, 8, 9]], device=device)
    paged = (x.unflatten(0, (10, 10)) for x in (k, v))
    assert_near(
        flash_attn.flash_attn_varlen_func(
            q, *paged, offsets, offsets, 70, 70, causal=True, block_table=table
        ),
        out,
    )


@pytest.mark.parametrize("causal", [False, True])
def test_flash_attn_with_kvcache(device, causal):
    q, k, v, k_cache, v_cache, angles = normal(
        (2, 3, 4, 16), *[(2, 3, 2, 16)] * 2, *[(5, 12, 2, 16)] * 2, (12, 8), device=device
    )
    lengths, slots, padding = torch.tensor(
        [[4, 9], [3, 0], [1, 2]], dtype=torch.int32, device=device
    )
    before = k_cache.clone(), v_cache.clone()
    out = flash_attn.flash_attn_with_kvcache(
        q,
        k_cache,
        v_cache,
        k,
        v,
        angles.cos(),
        angles.sin(),
        lengths,
        slots,
        padding,
        causal=causal,
    )
    for i, (length, slot, pad) in enumerate(
        zip(lengths.tolist(), slots.tolist(), padding.tolist(), strict=True)
    ):
        own = angles[length : length + 3, None]
        keys = torch.cat([before[0][slot, pad:length], rotate(k[i], own, True)])
        values = torch.cat([before[1][slot, pad:length], v[i]])
        assert_near(k_cache[slot, pad : length + 3], keys)
        assert_near(
            out[i],
            plain(
                rotate(q[i], own if causal else own[:1], True)[None],
                keys[None],
                values[None],
                causal=causal and "bottom_right",
            )[0],
        )
    assert torch.equal(k_cache[1], before[0][1])
    assert_near(
        flash_attn.flash_attn_with_kvcache(q, k_cache, v_cache, cache_seqlens=5),
        plain(q, k_cache[:2, :5], v_cache[:2, :5]),
    )


@pytest.mark.parametrize(("queries", "new"), [(1, 3), (2, 3), (4, 1), (2, 0)])
@pytest.mark.parametrize(("causal", "left"), [(False, -1), (True, -1), (False, 3)])
def test_rotary_with_more_or_fewer_queries_than_new_keys(device, causal, left, queries, new):
    q, k, v, k_cache, v_cache, angles = normal(
        (2, queries, 4, 16), *[(2, new, 2, 16)] * 2, *[(2, 12, 2, 16)] * 2, (13, 6), device=device
    )
    lengths, before = torch.tensor([4, 9], device=device), (k_cache.clone(), v_cache.clone())
    keywords = {"causal": causal, "window_size": (left, -1), "rotary_interleaved": False}
    out = flash_attn.flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, angles.cos(), angles.sin(), lengths, **keywords
    )
    for i, length in enumerate(lengths.tolist()):
        own = angles[length:, None]
        keys = torch.cat([before[0][i, :length], rotate(k[i], own[:new], False)])
        values = torch.cat([before[1][i, :length], v[i]])
        turned = rotate(q[i], own[: queries if causal or left >= 0 else 1], False)
        sight = {"causal": causal and "bottom_right", "window": (left if left >= 0 else None, None)}
        assert_near(out[i], plain(turned[None], keys[None], values[None], **sight)[0])
        assert_near(k_cache[i, : length + new], keys)


def test_merge_takes_flash_attns_empty_rows(device):
    q, k, v = inputs = normal((3, 1, 2, 16), *[(3, 4, 2, 16)] * 2, device=device, grad=True)
    parts = [
        flash_attn.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, return_softmax_lse=True)
        for lengths in torch.tensor([[0, 4, 0], [4, 0, 0]], device=device)
    ]
    out, lse = rapt.merge(*zip(*parts, strict=True), layout="blhd")
    assert not out[2].any() and (lse[2] == -torch.inf).all()
    mask = torch.tensor([True, True, False], device=device).view(3, 1, 1, 1)
    expected, expected_lse = plain_attention(
        *(x.transpose(1, 2) for x in inputs), mask=mask, return_lse=True
    )
    assert_same_gradients(
        (out.transpose(1, 2) + lse[..., None])[:2], (expected + expected_lse[..., None])[:2], inputs
    )


@pytest.mark.parametrize("groups", [1, 2])
def test_xformers_grouped_decode(device, groups):
    q, k, v = normal(
        (3, 1, groups, 16 // groups, 128),
        *[(3, 700, groups, 1, 128)] * 2,
        dtype=torch.float16,
        device=device,
    )
    expanded = (x.expand(-1, -1, -1, 16 // groups, -1) for x in (k, v))
    out = xops.memory_efficient_attention_forward(q, *expanded, op=xops.fmha.triton_splitk.FwOp)
    assert_near(out.flatten(2, 3), plain(q.flatten(2, 3), k[:, :, :, 0], v[:, :, :, 0]))


def test_xformers_biases(device):
    q, k, v, bias = inputs = normal(
        (2, 20, 8), (2, 30, 8), (2, 30, 8), (2, 20, 30), device=device, grad=True
    )
    biases = xops.fmha.attn_bias
    for given, keywords in (
        (bias, {"bias": bias[:, None]}),
        (xops.LowerTriangularMask().add_bias(bias), {"bias": bias[:, None], "causal": "top_left"}),
        (biases.LowerTriangularFromBottomRightMask(), {"causal": "bottom_right"}),
        (biases.LowerTriangularFromBottomRightMask().make_local_attention(4), {"window": (3, 0)}),
    ):
        expected = plain_attention(q[:, None], k[:, None], v[:, None], **keywords)[:, 0]
        assert_same_gradients(xops.memory_efficient_attention(q, k, v, given), expected, inputs[:3])


def test_xformers_blocks(device):
    parts = normal((2, 5, 2, 8), (1, 9, 2, 8), device=device)
    mask, x = xops.fmha.BlockDiagonalMask.from_tensor_list(parts)
    for out, part in zip(
        mask.split(xops.memory_efficient_attention(x, x, x, mask.make_causal())), parts, strict=True
    ):
        assert_near(out, plain(part, part, part, causal=True))
    padded = xops.fmha.attn_bias.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens(
        [1, 2], 9, [3, 7]
    )
    out = xops.memory_efficient_attention(x[:, :3], x[:, :18], x[:, :18], padded)
    assert_near(out[:, 1:], plain(x[:, 1:3], x[:, 9:16], x[:, 9:16], causal="bottom_right"))
    with pytest.raises(ValueError, match="covers 3 tokens"):
        xops.memory_efficient_attention(x, x, x, padded)
