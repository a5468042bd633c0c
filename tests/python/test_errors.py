"""Bad input names the argument, and leaves the output alone."""

import numpy as np
import pytest
import torch

import rapt

X = torch.zeros(2, 4, 6, 8)
BAD = [
    ({"q": X[0]}, "q has shape"),
    ({"k": X[:, :3]}, "k has 3 heads"),
    ({"k": X[:, :0], "v": X[:, :0]}, "k has 0 heads"),
    ({"v": X[:, :, :5]}, r"v has shape \(2, 4, 5, 8\)"),
    ({"k": X.double()}, "k .*float64"),
    ({"q": X.to(torch.uint8)}, "q has dtype torch.uint8"),
    ({"mask": torch.ones(1, 1, 6, 6, dtype=torch.int32)}, "mask .*int32"),
    ({"mask": torch.ones(6, 6, dtype=torch.bool)}, "mask has shape"),
    ({"bias": torch.ones(1, 1, 6, 5)}, "bias has shape"),
    ({"causal": "diagonal"}, "causal is 'diagonal'"),
    ({"causal": True, "k": X[:, :, :5], "v": X[:, :, :5]}, "6 queries and 5 keys"),
    ({"window": (-1, 2)}, "window_left is -1"),
    ({"window": 3}, "window is 3"),
    ({"scale": float("nan")}, "scale is"),
    ({"softcap": -1.0}, "softcap is -1"),
    ({"dropout": 1.5}, "dropout is 1.5"),
    ({"layout": "lbhd"}, "layout is"),
    ({"backend": "fast"}, "backend is 'fast'"),
    ({"k_lengths": torch.tensor([1, 7])}, r"k_lengths\[1\] is 7"),
    ({"pages": torch.tensor([[0], [2]])}, r"pages\[1\]\[0\] is 2"),
    ({"q_offsets": torch.tensor([0, 3, 6])}, "q has batch 2"),
    ({"q": torch.zeros(2, 4, 6, 1025), "k": torch.zeros(2, 4, 6, 1025)}, "at most 1024"),
]


@pytest.mark.parametrize(("changes", "message"), BAD, ids=[message for _, message in BAD])
def test_bad_argument(changes, message):
    out = torch.full_like(X, 7)
    with pytest.raises(ValueError, match=message):
        rapt.attention(**{"q": X, "k": X, "v": X, "out": out} | changes)
    assert (out == 7).all()


@pytest.mark.parametrize("convert", [torch.as_tensor, np.asarray])
def test_shapes_are_printed_in_the_callers_layout(convert):
    x, short, lse = convert(X), convert(X[:, :3]), convert(X[..., 0].mT)
    found = r"has shape \(2, 3, 6, 8\); expected \(2, 4, 6, 8\)"
    for call in (rapt.attention, rapt.explain):
        with pytest.raises(ValueError, match=rf"v {found}, as \(batch, k's length, k's heads,"):
            call(x, x, short, layout="blhd")
    with pytest.raises(ValueError, match=f"out {found}"):
        rapt.attention(x, x, x, out=short, layout="blhd")
    with pytest.raises(ValueError, match=rf"outs\[1\] {found}"):
        rapt.merge([x, short, x], [lse] * 3, layout="blhd")
    with pytest.raises(ValueError, match=f"v_cache {found}"):
        rapt.append(x, short, x, x, convert([0, 0]), layout="blhd")
    with pytest.raises(ValueError, match=r"bias has shape \(2, 3, 6, 8\).* to \(2, 6, 4, 4\)"):
        rapt.attention(x, x, x, bias=short, layout="blhd")


NUMBERS = {
    "scale": lambda x: rapt.attention(X, X, X, scale=x),
    "softcap": lambda x: rapt.attention(X, X, X, softcap=x),
    "dropout": lambda x: rapt.attention(X, X, X, dropout=x),
    "scale of sdpa": lambda x: rapt.torch.scaled_dot_product_attention(X, X, X, scale=x),
    "dropout of sdpa": lambda x: rapt.torch.scaled_dot_product_attention(X, X, X, dropout_p=x),
    "scale of flash_attn": lambda x: rapt.flash_attn.flash_attn_func(X, X, X, softmax_scale=x),
    "softcap of flash_attn": lambda x: rapt.flash_attn.flash_attn_func(X, X, X, softcap=x),
    "scale of xformers": lambda x: rapt.xformers.memory_efficient_attention(X, X, X, scale=x),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_a_number_that_requires_a_gradient(name):
    number = torch.nn.Parameter(torch.tensor(0.5))
    with pytest.raises(TypeError, match=f"{name.split()[0]} requires a gradient"):
        NUMBERS[name](number)
    with torch.no_grad():
        assert NUMBERS[name](number).shape == X.shape


def test_overlapping_output():
    packed = torch.ones(2, 4, 6, 2, 8)
    for out in (X, X[:1].clone().expand_as(X)):
        with pytest.raises(ValueError, match="overlap"):
            rapt.attention(X, X, X, out=out)
    assert not rapt.attention(packed[:, :, :, 0], X, X, out=packed[:, :, :, 1]).any()


def test_wrong_types():
    for arguments, keywords in (
        ((X.tolist(), X, X), {}),
        ((X, X.numpy(), X), {}),
        ((X.numpy(), X, X), {}),
        ((X, X, X), {"scale": "1"}),
    ):
        with pytest.raises(TypeError, match="expected"):
            rapt.attention(*arguments, **keywords)
    with pytest.raises(ValueError, match="read-only"):
        rapt.attention(*[X.numpy()] * 3, out=np.broadcast_to(X.numpy().copy(), X.shape))


@pytest.mark.emulated
def test_forced_backend_gives_its_reason(device, on_gpu):
    x = X.to(device).double()
    with pytest.raises(rapt.UnsupportedError, match="float64"):
        rapt.attention(x, x, x, backend="mma" if on_gpu else "cpu")
    assert "far slower" in str(rapt.explain(x, x, x))


def test_mixed_devices(gpu):
    with pytest.raises(ValueError, match="k is on the CPU; expected GPU 0"):
        rapt.attention(X.to(gpu), X, X)
