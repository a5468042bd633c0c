"""torch.func, and batched gradients."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import functionalize, grad, jacrev, jvp, vjp, vmap
from torch.nn.functional import scaled_dot_product_attention as stock

import rapt
from plain import assert_near, normal, plain_attention
from rapt import _binding
from rapt.torch import activate, scaled_dot_product_attention, stats

ALL = (0, 1, 2, 3)


def wide(*shapes, device):
    return normal(*shapes, dtype=torch.float64, device=device)


def loss_of(attend):
    return lambda *inputs: attend(*inputs).sin().sum()


def assert_all_near(found, wanted):
    leaves = torch.utils._pytree.tree_leaves
    for one, other in zip(leaves(found), leaves(wanted), strict=True):
        assert_near(one, other)


def twice(x):
    return torch.stack([x, x.flip(-1)])


def pulled_back(attend, *inputs):
    out, pull_back = vjp(attend, *inputs)
    return pull_back(out), vmap(pull_back)(twice(out))


def batched_gradients(attend, *inputs):
    out = attend(*(inputs := [x.detach().requires_grad_() for x in inputs]))
    return torch.autograd.grad(out, inputs, twice(out.detach()), is_grads_batched=True)


PROGRAMS = {
    "grad": lambda f, *x: grad(loss_of(f), ALL)(*x),
    "vjp": pulled_back,
    "jacrev": lambda f, *x: jacrev(f, ALL)(*x),
    "vmap of vmap": lambda f, q, k, v, bias: vmap(
        vmap(f, (None, 4, None, None)), (0, None, None, 0)
    )(twice(q), twice(k).movedim(0, 4), v, twice(bias)),
    "vmap of grad": lambda f, q, *x: vmap(grad(loss_of(f), ALL), (0, None, None, None))(
        twice(q), *x
    ),
    "grad of vmap": lambda f, *x: grad(loss_of(vmap(f)), ALL)(*map(twice, x)),
    "jacrev of grad": lambda f, *x: jacrev(grad(loss_of(f)), ALL)(*x),
    "batched gradients": batched_gradients,
}
WAYS = {
    "native": lambda q, k, v, bias: rapt.attention(q, k, v, bias=bias),
    "drop-in": partial(scaled_dot_product_attention, enable_gqa=True),
    "activate": partial(stock, enable_gqa=True),
}


@pytest.fixture
def calls(device, monkeypatch):
    """Counts the kernels' calls, forward and backward."""
    made = []
    for name in ("attention", "attention_backward"):

        def counted(*arguments, name=name, function=getattr(_binding, name)):  # noqa: B008
            function(*arguments)
            made.append(name)

        monkeypatch.setattr(_binding, name, counted)
    return made


@pytest.mark.emulated
@pytest.mark.parametrize("way", WAYS)
def test_transforms_fold_into_one_call(device, calls, way):
    inputs = wide((2, 4, 3, 2), (2, 2, 5, 2), (2, 2, 5, 3), (1, 4, 1, 5), device=device)
    handed_back = stats()["handed_back"]
    with activate() if way == "activate" else nullcontext():
        for name, program in PROGRAMS.items():
            calls.clear()
            wanted = program(lambda q, k, v, bias: plain_attention(q, k, v, bias=bias), *inputs)
            assert_all_near(program(WAYS[way], *inputs), wanted)
            assert calls.count("attention") == 1 and len(calls) <= 3, name
        assert_near(functionalize(WAYS[way])(*inputs), WAYS[way](*inputs))
    assert stats()["handed_back"] == handed_back


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("mapped", "fixed", "folds"),
    [
        (["k_lengths", "alibi", "mask"], [], True),
        (["sinks"], ["k_lengths", "alibi", "mask"], True),
        (["k"], ["pages", "sinks"], True),
        (["q"], ["q_offsets"], True),
        (["pages", "k"], [], False),
        (["q_offsets"], ["sinks"], False),
    ],
    ids=str,
)
def test_any_argument_may_be_mapped(device, calls, mapped, fixed, folds):
    batch = 1 if "q_offsets" in mapped + fixed else 2
    q, k, sinks, slopes = wide((2, batch, 3, 4, 2), (2, 2, 5, 2, 2), (2, 4), (2, 4), device=device)
    pairs = {
        "q": q,
        "k": k,
        "sinks": sinks,
        "alibi": slopes.abs(),
        "mask": torch.rand(2, batch, 1, 3, 5, device=device) > 0.3,
        "k_lengths": torch.tensor([[5, 2], [3, 4]], device=device),
        "pages": torch.tensor([[[1], [0]], [[1], [1]]], device=device),
        "q_offsets": torch.tensor([[0, 1, 3], [0, 2, 2]], device=device),
    }

    def run(varying):
        given = {name: pairs[name][0] for name in ("q", "k", *fixed)} | varying
        learnt = {name: given.pop(name) for name in ("q", "k", "sinks") if name in given}

        def loss(x):
            out, lse = rapt.attention(v=x["k"].cos(), layout="blhd", return_lse=True, **x, **given)
            return out.sin().sum() + lse.nan_to_num(neginf=0).sum(), out

        return grad(loss, has_aux=True)(learnt)

    found = vmap(run)({name: pairs[name] for name in mapped})
    assert calls.count("attention") == (1 if folds else 2)
    for i in range(2):
        wanted = run({name: pairs[name][i] for name in mapped})
        assert_all_near(torch.utils._pytree.tree_map(lambda x, i=i: x[i], found), wanted)


@pytest.mark.emulated
@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout(device, randomness):
    """With the identity as V, the output is the weights."""
    q, d_out = normal(*[(1, 2, 16, 16)] * 2, device=device)
    v = torch.eye(16, device=device).expand(2, 1, 2, 16, 16)

    def weights_and_gradients(v):
        out, pull_back = vjp(lambda v: rapt.attention(q, q, v, dropout=0.5), v)
        return out, vmap(pull_back)(twice(d_out))[0]

    out, d_v = vmap(weights_and_gradients, randomness=randomness)(v)
    assert torch.equal(out[0], out[1]) == (randomness == "same")
    assert_near(d_v, out[:, None].double().mT @ twice(d_out).double())
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(weights_and_gradients)(v)


@pytest.mark.emulated
def test_batched_gradients_of_pages(device):
    pages = torch.tensor([[0, 2], [2, 1]], device=device)

    def exact(q, k):
        return plain_attention(q, *[k[pages].transpose(1, 2).flatten(2, 3)] * 2)

    inputs = wide((2, 2, 3, 4), (3, 2, 4, 4), device=device)
    found = batched_gradients(lambda q, k: rapt.attention(q, k, k, pages=pages), *inputs)
    assert_all_near(found, batched_gradients(exact, *inputs))


@pytest.mark.emulated
def test_merged_parts(device):
    def merged(q, k):
        parts = [rapt.attention(q, x, x, return_lse=True) for x in k.chunk(2, 2)]
        return rapt.merge(*zip(*parts, strict=True))[0]

    inputs = normal((3, 1, 2, 3, 8), (3, 1, 2, 6, 8), device=device)
    wanted = vmap(grad(loss_of(lambda q, k: plain_attention(q, k, k)), (0, 1)))(*inputs)
    assert_all_near(vmap(grad(loss_of(merged), (0, 1)))(*inputs), wanted)


def test_compiled(device):
    (x,) = normal((3, 1, 2, 5, 8), device=device)
    program = vmap(grad(loss_of(lambda x: rapt.attention(x, x, x) + stock(x, x, x))))
    wanted = vmap(grad(loss_of(lambda x: 2 * plain_attention(x, x, x))))(x)
    with activate():
        assert_near(torch.compile(program, fullgraph=True, backend="aot_eager")(x), wanted)


@pytest.mark.emulated
def test_no_derivative_is_a_silent_zero(device):
    x, slopes, half = *normal((1, 2, 3, 8), 2, device=device), torch.tensor(0.5)

    def attend(q=x, **keywords):
        return rapt.attention(q, x, x, **keywords).sum()

    def beneath_grad(name):
        return lambda value: grad(lambda q: attend(q, **{name: value * 1}))(x).sum()

    for name, function, at in (
        ("alibi", lambda value: attend(alibi=value), slopes),
        ("alibi", beneath_grad("alibi"), slopes),
        ("scale", lambda value: attend(scale=value), half),
        ("scale", beneath_grad("scale"), half),
    ):
        with pytest.raises(NotImplementedError, match=f"{name} .* forward-mode"):
            jvp(function, (at,), (at,))
    with (
        forward_ad.dual_level(),
        pytest.raises(NotImplementedError, match=r"alibi .* forward-mode"),
    ):
        attend(alibi=forward_ad.make_dual(slopes, slopes))
    with pytest.raises(NotImplementedError, match="alibi"):
        grad(beneath_grad("alibi"))(slopes)
    with pytest.raises(TypeError, match="scale requires a gradient"):
        grad(beneath_grad("scale"))(half)
