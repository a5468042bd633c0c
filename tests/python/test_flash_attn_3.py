"""FlashAttention-3's functions. Arguments go by position, as their order is what differs."""

import inspect
from functools import partial

import pytest
import torch

from plain import assert_near, assert_same_gradients, normal, plain_attention
from rapt import flash_attn_3
from rapt.flash_attn import flash_attn_interface as version_2

NO_DESCALES = (None, None, None)
OPTIONS = {"scale": 0.4, "causal": "bottom_right", "window": (5, None), "softcap": 2.0}
UNSERVED = ["attention_chunk", "seqused_q", "rotary_seqlens"]


def plain(*inputs, **more):
    inputs = (x.transpose(1, 2) for x in inputs)
    out, lse = plain_attention(*inputs, return_lse=True, **OPTIONS, **more)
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


class TestAMixedStep:
    """A decode and two chunks, over shuffled pages whose rows hold K and then V."""

    @pytest.fixture(autouse=True, params=[1, 16], ids="pages of {}".format)
    def step(self, request, device):
        size, dtype = request.param, torch.bfloat16
        self.q, keys, self.sinks = normal(
            (46, 4, 32), (3, 96, 2, 64), (4,), dtype=dtype, device=device
        )
        self.rows, self.used = (
            torch.tensor(x, dtype=torch.int32, device=device) for x in ([0, 1, 6, 46], [90, 18, 63])
        )
        parts = [
            plain(q[None], *x[None, :used].chunk(2, 3), sinks=self.sinks)
            for q, x, used in zip(self.q.split([1, 5, 40]), keys, [90, 18, 63], strict=True)
        ]
        outs, lses = zip(*parts, strict=True)
        self.wanted = torch.cat(outs, 1)[0], torch.cat(lses, 2)[0]
        order = torch.randperm(3 * 96 // size, device=device)
        self.pages = order.argsort().view(3, -1).int()
        self.caches = keys.view(-1, size, 2, 64)[order].chunk(2, 3)
        ones = torch.ones(1, device=device).expand(3, 2)
        self.keywords = {
            "softmax_scale": 0.4,
            "causal": True,
            "window_size": [5, 0],
            "softcap": 2.0,
        }
        self.keywords |= {"cu_seqlens_q": self.rows, "max_seqlen_q": 40, "return_softmax_lse": True}
        self.keywords |= {"k_descale": ones, "v_descale": ones}

    @pytest.mark.parametrize("num_splits", [0, 1])
    def test_as_vllm_calls(self, num_splits):
        out = torch.empty_like(self.q)
        cache = {"seqused_k": self.used, "max_seqlen_k": 96, "block_table": self.pages}
        tuning = {"scheduler_metadata": None, "fa_version": 3, "num_splits": num_splits}
        found = flash_attn_3.flash_attn_varlen_func(
            self.q, *self.caches, out=out, s_aux=self.sinks, **cache, **tuning, **self.keywords
        )
        assert found[0] is out
        for pair in zip(found, self.wanted, strict=True):
            assert_near(*pair)
        with pytest.raises(ValueError, match="cu_seqlens_k is None"):
            flash_attn_3.flash_attn_varlen_func(self.q, *self.caches, **self.keywords)

    def test_as_sglang_calls(self):
        cache = {
            "page_table": self.pages,
            "cache_seqlens": self.used,
            "cu_seqlens_k_new": self.rows,
        }
        call = partial(flash_attn_3.flash_attn_with_kvcache, self.q, *self.caches, **cache)
        for pair in zip(call(sinks=self.sinks, **self.keywords), self.wanted, strict=True):
            assert_near(*pair)
        with pytest.raises(ValueError, match="cu_seqlens_q is given"):
            call(k=self.q, v=self.q, **self.keywords)
        with pytest.raises(ValueError, match="cache_leftpad is given"):
            call(cache_leftpad=self.used, **self.keywords)


@pytest.mark.emulated
def test_descales_of_an_fp8_cache(device):
    q, *new = normal((2, 3, 4, 16), *[(2, 3, 2, 16)] * 2, dtype=torch.float16, device=device)
    caches = normal(*[(2, 9, 2, 16)] * 2, dtype=torch.float8_e4m3fn, device=device)
    scales = torch.rand(2, 2, 2, device=device) + 0.5
    keywords = {"softmax_scale": 0.4, "causal": True, "window_size": (5, -1), "softcap": 2.0}
    keywords |= {"k_descale": scales[0], "v_descale": scales[1]}
    out = flash_attn_3.flash_attn_with_kvcache(q, *caches, *new, cache_seqlens=6, **keywords)
    factors = scales[:, :, None, :, None]
    for cache, x, factor in zip(caches, new, factors, strict=True):
        assert torch.equal(cache[:, 6:].float(), (x / factor).to(cache.dtype).float())
    expected, _ = plain(q, *(x.double() * y for x, y in zip(caches, factors, strict=True)))
    assert_near(out, expected)
    assert_near(flash_attn_3.flash_attn_func(q, *caches, **keywords), expected)
    ends = torch.arange(3, dtype=torch.int32, device=device)
    packed = (x.flatten(0, 1) for x in (q, *caches))
    out = flash_attn_3.flash_attn_varlen_func(*packed, ends * 3, ends * 9, **keywords)
    assert_near(out.view_as(q), expected)

    halves = [x.half() for x in caches]  # for which FlashAttention-3 ignores them
    assert_near(flash_attn_3.flash_attn_func(q, *halves, **keywords), plain(q, *halves)[0])


def plain_with_qv(q, k, v, qv, **more):
    """By the definition: the second product is a bias on the scores of the first."""
    q, k, v, qv = (x.transpose(1, 2).double() for x in (q, k, v, qv))
    scale = (q.shape[-1] + v.shape[-1]) ** -0.5
    return plain_attention(q, k, v, bias=qv @ v.mT * scale, scale=scale, **more).transpose(1, 2)


@pytest.mark.parametrize("arrangement", ["v first", "k first", "apart"])
def test_qv_reads_one_buffer_in_place(device, arrangement, monkeypatch):
    shapes = (2, 2, 4, 64), (2, 2, 4, 512), (2, 40, 1, 576)
    q, qv, cache = normal(*shapes, dtype=torch.bfloat16, device=device)
    v, k = cache.split([512, 64], -1)
    if arrangement != "v first":
        k, v = cache.split([64, 512], -1) if arrangement == "k first" else (k.clone(), v.clone())
    keys, attention = [], version_2.attention
    monkeypatch.setattr(
        version_2, "attention", lambda *x, **more: keys.append(x[1]) or attention(*x, **more)
    )
    expected = plain_with_qv(q, k, v, qv, causal="bottom_right")
    assert_near(flash_attn_3.flash_attn_func(q, k, v, None, True, qv), expected)

    rows, used, pages = (torch.tensor(x, device=device) for x in ([0, 2, 4], [40, 40], [[0], [1]]))
    packed = {"cu_seqlens_q": rows, "causal": True}
    q, qv, expected = (x.flatten(0, 1) for x in (q, qv, expected))
    as_vllm = {"q_v": qv, "seqused_k": used, "block_table": pages}
    assert_near(flash_attn_3.flash_attn_varlen_func(q, k, v, **as_vllm, **packed), expected)
    as_sglang = {"qv": qv, "cache_seqlens": used, "page_table": pages}
    assert_near(flash_attn_3.flash_attn_with_kvcache(q, k, v, **as_sglang, **packed), expected)
    assert [x.data_ptr() == cache.data_ptr() for x in keys] == [arrangement != "apart"] * 3


def test_qv_has_gradients(device):
    q, qv, cache = normal((1, 5, 2, 8), (1, 5, 2, 16), (1, 9, 1, 24), device=device, grad=True)
    v, k = cache.split([16, 8], -1)
    out = flash_attn_3.flash_attn_func(q, k, v, qv=qv)
    v, k = cache.split([16, 8], -1)
    assert_same_gradients(out, plain_with_qv(q, k, v, qv), (q, qv, cache))


def test_qv_with_new_keys_in_an_fp8_cache(device):
    shapes = (1, 1, 2, 16), (1, 1, 2, 32), (1, 1, 1, 16), (1, 1, 1, 32)
    q, qv, *new = normal(*shapes, dtype=torch.float16, device=device)
    (cache,) = normal((1, 9, 1, 48), dtype=torch.float8_e4m3fn, device=device)
    v, k = cache.split([32, 16], -1)
    scale = torch.full((1, 1), 0.5, device=device)
    call = partial(flash_attn_3.flash_attn_with_kvcache, q, k, v, *new, qv, cache_seqlens=8)
    before = cache.float()
    with pytest.raises(ValueError, match="k_descale is not v_descale"):
        call(k_descale=scale, v_descale=2 * scale)
    assert torch.equal(cache.float(), before)
    out = call(k_descale=scale, v_descale=scale)
    assert torch.equal(v[:, 8:].float(), (new[1] * 2).to(v.dtype).float())
    assert_near(out, plain_with_qv(q, k.double() / 2, v.double() / 2, qv))


def test_a_wrong_qv_is_refused_before_the_cache_is_written():
    q, cache, new = normal((1, 1, 2, 8), (2, 1, 4, 1, 8), (2, 1, 1, 1, 8))
    before = cache.clone()
    with pytest.raises(ValueError, match=r"^qv is"):
        flash_attn_3.flash_attn_with_kvcache(q, *cache, *new, q[..., :4], cache_seqlens=0)
    assert torch.equal(cache, before)
    with pytest.raises(ValueError, match="qv and q_v"):
        flash_attn_3.flash_attn_varlen_func(q, q, q, None, qv=q, q_v=q)


def test_fp8_is_refused_rather_than_left_unscaled():
    x = torch.zeros(1, 4, 1, 16).to(torch.float8_e4m3fn)
    with pytest.raises((TypeError, ValueError), match="q has"):
        flash_attn_3.flash_attn_func(x, x, x, k_descale=torch.full((1, 1), 2.0))


@pytest.mark.parametrize("name", flash_attn_3.__all__)
def test_what_is_not_served_is_refused(name):
    function = getattr(flash_attn_3, name)
    parameters = inspect.signature(function).parameters.values()
    needed = [None for x in parameters if x.default is x.empty]
    for x in parameters:
        if x.name in UNSERVED and x.default is not x.empty:
            with pytest.raises(ValueError, match=f"^{x.name} is"):
                function(*needed, **{x.name: 1})
