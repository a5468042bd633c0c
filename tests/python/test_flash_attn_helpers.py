"""flash-attn's padding and rotary modules."""

import pytest
import torch

from plain import assert_near, assert_same_gradients, normal, plain_attention
from rapt.flash_attn import bert_padding, flash_attn_varlen_qkvpacked_func
from rapt.flash_attn.layers import rotary
from rapt.flash_attn.ops.triton.rotary import apply_rotary


def test_attention_between_unpadding_and_padding(device):
    (qkv,) = normal((3, 5, 3, 2, 16), device=device, grad=True)
    mask = torch.tensor([[0, 1, 1, 0, 1], [0] * 5, [1, 1, 1, 1, 0]], device=device)
    tokens, indices, offsets, longest, used = bert_padding.unpad_input(qkv, mask)
    assert (offsets.tolist(), longest, used.tolist()) == ([0, 3, 3, 7], 4, [3, 0, 4])
    assert offsets.dtype == used.dtype == torch.int32
    out = flash_attn_varlen_qkvpacked_func(tokens, offsets, longest)
    pairs = (mask[:, None, :, None] * mask[:, None, None]).bool()
    expected = plain_attention(*qkv.permute(2, 0, 3, 1, 4), mask=pairs).transpose(1, 2)
    assert_same_gradients(bert_padding.pad_input(out, indices, 3, 5), expected, [qkv])


def test_unused_tokens_and_concatenated_sequences(device):
    x = torch.arange(8, device=device).view(2, 4, 1)
    mask, unused, lengths = torch.tensor(
        [[[1, 0, 0, 0], [1, 1, 0, 0]], [[0, 1, 0, 0], [0, 0, 1, 0]], [[2, 1, 0, 0], [4, 0, 0, 0]]],
        device=device,
    )
    tokens, _, offsets, longest, used = bert_padding.unpad_input(x, mask, unused)
    assert tokens.flatten().tolist() == [0, 1, 4, 5, 6]
    assert (offsets.tolist(), longest, used.tolist()) == ([0, 2, 5], 3, [1, 2])
    tokens, _, offsets, longest = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert tokens.flatten().tolist() == [0, 1, 2, 4, 5, 6, 7]
    assert (offsets.tolist(), longest) == ([0, 2, 3, 7], 4)
    with pytest.raises(ValueError, match="the mask has shape"):
        bert_padding.unpad_input(x, mask[:, :3])


def turned(x, factors, interleaved):
    """Multiplies pairs of columns, as complex numbers in fp64, by a row for each token."""
    n, out = factors.shape[-1], x.double().clone()
    real, imaginary = (
        (slice(0, 2 * n, 2), slice(1, 2 * n, 2)) if interleaved else (slice(n), slice(n, 2 * n))
    )
    product = (
        torch.complex(x[..., real].double(), x[..., imaginary].double()) * factors[..., None, :]
    )
    out[..., real], out[..., imaginary] = product.real, product.imag
    return out


def tables(device, positions=12, pairs=3):
    cos, sin = normal((positions, pairs), (positions, pairs), device=device)
    return cos, sin, torch.complex(cos.double(), sin.double())


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("starts", [2, [7, 0]])
def test_rotary(device, interleaved, inplace, starts):
    (source,) = normal((2, 5, 2, 2, 8), dtype=torch.float16, device=device, grad=True)
    cos, sin, factors = tables(device)
    offsets = torch.tensor(starts, device=device)
    rows = factors[offsets[..., None] + torch.arange(5, device=device)]
    expected, x = turned(source[:, :, 0], rows, interleaved), source.clone().unbind(2)[0]
    out = rotary.apply_rotary_emb(
        x, cos, sin, interleaved, inplace, offsets if offsets.ndim else starts
    )
    assert torch.equal(x, out if inplace else source[:, :, 0])
    assert_same_gradients(out, expected, [source])


@pytest.mark.parametrize("conjugate", [False, True])
def test_rotary_on_packed_tokens(device, conjugate):
    (x,) = normal((8, 2, 8), device=device, grad=True)
    cos, sin, factors = tables(device)
    bounds, offsets = torch.tensor([0, 3, 3, 7], device=device).int(), torch.tensor([4, 1, 9])
    rows = torch.cat([factors[4:7], factors[9:12], torch.ones_like(factors[:2])])  # two lack a row
    out = apply_rotary(x, cos, sin, offsets.to(device), bounds, 4, conjugate=conjugate)
    assert_same_gradients(out, turned(x, rows.conj() if conjugate else rows, False), [x])


def test_rotary_with_a_table_for_each_sequence(device):
    (x,) = normal((2, 6, 2, 8), dtype=torch.float16, device=device)
    cos, sin, factors = (table.view(2, 6, 3) for table in tables(device))
    out = rotary.apply_rotary_emb_torch(x, cos, sin, True)
    assert_near(out, turned(x, factors, True), torch.float32)


@pytest.mark.parametrize("scale_base", [None, 4])
@pytest.mark.parametrize("form", ["stacked", "grouped", "apart"])
def test_rotary_module(device, form, scale_base):
    (x,) = normal((2, 5, 6, 8), device=device, grad=True)
    module = rotary.RotaryEmbedding(6, 100, scale_base=scale_base, device=device)
    with torch.inference_mode():
        module(torch.ones(1, 2, 3, 1, 8, device=device))  # the tables must then grow
        module(torch.ones(1, 8, 3, 1, 8, device=device))
    given, queries, keys = x.clone(), 2, 2
    if form == "stacked":
        out = module(given.unflatten(2, (3, 2)), seqlen_offset=3).flatten(2, 3)
    elif form == "grouped":
        out, queries, keys = module(given, seqlen_offset=3, num_heads_q=4), 4, 1
    else:
        offsets = torch.tensor([3, 3], device=device)
        q, kv = module(given[:, :, :2], given[:, :, 2:].unflatten(2, (2, 2)), offsets)
        out = torch.cat([q, kv.flatten(2, 3)], 2)

    positions = torch.arange(3, 8, device=device).double()[:, None]
    columns = torch.tensor([0, 2, 4], device=device).double()
    factors = torch.exp(1j * positions * 100 ** (-columns / 6))
    decay = ((columns + 2.4) / 8.4) ** ((positions - 4) / scale_base) if scale_base else 1
    q, k, v = x.split([queries, keys, keys], 2)
    expected = [turned(q, factors * decay, False), turned(k, factors / decay, False), v.double()]
    assert torch.equal(given, out) and not module.state_dict()
    assert_same_gradients(out, torch.cat(expected, 2), [x])


def test_a_rotary_module_in_16_bits_keeps_its_frequencies(device):
    (qkv,) = normal((1, 2, 3, 1, 8), dtype=torch.bfloat16, device=device)
    angles = torch.tensor([[3000.0], [3001.0]]).double() * torch.tensor([1, 0.1, 0.01, 0.001])
    expected = turned(qkv[:, :, 0], torch.exp(1j * angles).to(device), False)
    module = rotary.RotaryEmbedding(8).to(device, torch.bfloat16)
    assert module(qkv, seqlen_offset=3000) is qkv
    assert_near(qkv[:, :, 0], expected)


X, COS = torch.ones(1, 4, 3, 8), torch.ones(5, 4)
REFUSALS = {
    "seqlen_offsets is 2": lambda: rotary.apply_rotary_emb(X, COS, COS, seqlen_offsets=2),
    "seqlen_offsets has shape": lambda: apply_rotary(X, COS, COS, torch.tensor([0, 0])),
    "cos and sin have shapes": lambda: rotary.apply_rotary_emb(X[..., :6], COS, COS),
    "num_heads_q is 2": lambda: rotary.apply_rotary_emb_qkv_(X, COS, COS, num_heads_q=2),
    "max_seqlen is None": lambda: rotary.RotaryEmbedding(8)(X, seqlen_offset=torch.tensor([0])),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises(ValueError, match=message):
        REFUSALS[message]()
