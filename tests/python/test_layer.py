import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from plain import assert_near, assert_same_gradients, normal
from rapt.torch import MultiheadAttention, convert

FLAG = st.booleans()


def both(device, *arguments, **keywords):
    stock = nn.MultiheadAttention(*arguments, **keywords).to(device)
    for parameter in stock.parameters():
        nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5)
    layer = MultiheadAttention(*arguments, **keywords).to(device)
    layer.load_state_dict(stock.state_dict())
    return layer, stock


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@given(
    bias=FLAG,
    extra=st.sets(st.sampled_from(["add_bias_kv", "add_zero_attn"])),
    batch_first=FLAG,
    batched=FLAG,
    kdim=st.sampled_from([None, 10]),
    mask=st.sampled_from([None, "bool", "float", "heads"]),
    padding=st.sampled_from([None, "bool", "float"]),
    weights=FLAG,
    average=FLAG,
    queries=st.sampled_from([5, 300]),
)
def test_matches_pytorch(
    device, bias, extra, batch_first, batched, kdim, mask, padding, weights, average, queries
):
    layer, stock = both(
        device,
        16,
        4,
        bias=bias,
        batch_first=batch_first,
        kdim=kdim,
        vdim=kdim,
        **dict.fromkeys(extra, True),
    )
    batch = 3 if batched else 1
    inputs = normal((batch, queries, 16), *[(batch, 7, kdim or 16)] * 2, device=device, grad=True)
    arranged = [x[0] if not batched else x if batch_first else x.transpose(0, 1) for x in inputs]
    scores, padded = normal((batch * 4, queries, 7), (batch, 7) if batched else 7, device=device)
    scores[..., 0] = padded[..., 0] = -1
    keywords = {
        "attn_mask": {"bool": scores[0] > 0, "float": scores[0], "heads": scores > 0}.get(mask),
        "key_padding_mask": {"bool": padded > 0, "float": padded}.get(padding),
        "need_weights": weights,
        "average_attn_weights": average,
    }
    (out, found), (expected, wanted) = layer(*arranged, **keywords), stock(*arranged, **keywords)
    torch.testing.assert_close(found, wanted)
    assert_same_gradients(out, expected, inputs)


def test_pytorchs_own_samples(device):
    database = pytest.importorskip("torch.testing._internal.common_modules")
    (info,) = (info for info in database.module_db if info.module_cls is nn.MultiheadAttention)
    samples = info.module_inputs_func(
        info, device=device, dtype=torch.float32, requires_grad=False, training=False
    )
    for sample in samples:
        layer, stock = both(
            device, *sample.constructor_input.args, **sample.constructor_input.kwargs
        )
        call = sample.forward_input
        for found, wanted in zip(
            layer(*call.args, **call.kwargs), stock(*call.args, **call.kwargs), strict=True
        ):
            defined = wanted.isfinite()  # PyTorch gives NaN to a query that sees no key
            torch.testing.assert_close(found[defined], wanted[defined], atol=2e-4, rtol=1e-4)
    assert len(samples) >= 16


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_tiny_layer(device, dtype):
    layer, stock = (module.to(dtype) for module in both(device, 16, 4, batch_first=True))
    (x,) = normal((2, 8, 16), dtype=dtype, device=device)
    layer(x, x, x, need_weights=False)[0].square().sum().backward()
    expected = stock.double()(*[x.double()] * 3, need_weights=False)[0]
    expected.square().sum().backward()
    with torch.no_grad():
        assert_near(layer(x, x, x, need_weights=False)[0], expected)
    for one, other in zip(layer.parameters(), stock.parameters(), strict=True):
        assert_near(one.grad, other.grad)


@pytest.mark.emulated
@pytest.mark.parametrize("weights", [False, True])
def test_float_masks_add_and_hidden_queries_get_zeros(device, weights):
    layer, stock = both(device, 16, 4, batch_first=True, bias=False)
    x, mask = normal((2, 8, 16), (8, 8), device=device)
    expected = stock(x, x, x, attn_mask=mask)[0]
    with torch.no_grad():
        assert_near(layer.eval()(x, x, x, attn_mask=mask, need_weights=weights)[0], expected)
        padding = torch.tensor([[False], [True]], device=device).expand(2, 8)
        out, found = layer(x, x, x, key_padding_mask=padding, need_weights=weights)
    assert out[0].all() and not out[1].any() and not (weights and found[1].any())


@pytest.mark.emulated
def test_convert_shares_parameters(device):
    stock = (
        nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)
        .to(device)
        .eval()
    )
    model, (x,) = copy.deepcopy(stock), normal((2, 8, 16), device=device)
    parameters = list(model.parameters())
    assert convert(model) is model and all(
        a is b for a, b in zip(parameters, model.parameters(), strict=True)
    )
    assert type(model.layers[1].self_attn) is MultiheadAttention
    mask = nn.Transformer.generate_square_subsequent_mask(8, device)
    with torch.no_grad():
        assert_near(model(x, mask, is_causal=True), stock(x, mask, is_causal=True))


def test_bad_input():
    layer, x = MultiheadAttention(16, 4, batch_first=True), torch.zeros(2, 8, 16)
    with pytest.raises(ValueError, match=r"attn_mask has shape \(8, 7\); expected \(8, 8\)"):
        layer(x, x, x, attn_mask=torch.zeros(8, 7))
    with pytest.raises(ValueError, match=r"key_padding_mask has shape \(8, 2\); expected \(2, 8\)"):
        layer(x, x, x, key_padding_mask=torch.zeros(8, 2))
    with pytest.raises(ValueError, match="15 features"):
        layer(x, x, x[..., 1:])
