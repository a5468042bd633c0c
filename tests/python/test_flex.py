"""rapt.torch.flex_attention: its arguments, its masks, and score functions on every path."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask

import rapt
from flex import assert_matches, fused, inputs, same_score, uncompiled  # noqa: F401
from plain import assert_near
from rapt._flex import compiler, pattern, source, tracing
from rapt._flex import fused as fused_calls
from rapt.bench._flex import flex_cases
from rapt.bench._measure import measure
from rapt.torch import flex_attention

# ruff: noqa: F811


def causal(b, h, i, j):
    return i >= j


def learnt(device, *shape, dtype=torch.float32):
    return (torch.randn(shape, device=device) / 2).to(dtype).requires_grad_()


# ---- Masks ----


@pytest.mark.parametrize("size", [128, (64, 256), 48, (100, 64)], ids=str)
def test_any_block_size(device, size):
    def mask_mod(b, h, i, j):
        return (i - j).abs() < 70 + 30 * b + 11 * h

    block_mask = create_block_mask(mask_mod, 2, 2, 150, 290, device, BLOCK_SIZE=size)
    assert_matches(*inputs(device, keys=290, kv_heads=1), None, block_mask)


def test_mask_mod_decides_only_within_partial_blocks(device):
    """As in compiled FlexAttention, also for heads that the lists do not tell apart."""
    counts = torch.ones(1, 1, 2, dtype=torch.int32, device=device)
    partial, whole = (
        torch.tensor([[[[first, 9, 9], [2, 9, 9] if first else [1, 9, 9]]]], device=device).int()
        for first in (1, 0)
    )

    def mask_mod(b, h, i, j):
        return (i + j + h) % 3 == 0

    def exact(b, h, i, j):
        return (j // 64 == i // 64) | ((j // 64 == i // 64 + 1) & mask_mod(b, h, i, j))

    block_mask = BlockMask.from_kv_blocks(counts, partial, counts, whole, 64, mask_mod, (128, 192))
    q, k, v = inputs(device, shape=(2, 2, 128, 16), keys=192)
    assert_matches(q, k, v, None, block_mask, exact_mask=exact)


@pytest.fixture
def evaluations(monkeypatch):
    """The number of blocks in each evaluation of a mask_mod."""
    counts, evaluate = [], pattern.evaluate

    def counted(function, given):
        counts.append(len(given["key"]))
        return evaluate(function, given)

    monkeypatch.setattr(pattern, "evaluate", counted)
    return counts


@pytest.mark.parametrize("way", ["plain", "computed", "inference"])
def test_a_mask_is_evaluated_once_and_after_each_change(device, evaluations, way):
    with torch.inference_mode(way == "inference"):
        q, k, v = (x.detach() for x in inputs(device))
        shifts, window = torch.zeros(150, dtype=torch.int64, device=device), [300]

        def mask_mod(b, h, i, j):
            own = (shifts.abs() if way == "computed" else shifts)[i]
            return (i - own >= j) & (i - j < window[0])

        block_mask = create_block_mask(mask_mod, None, None, 150, 150, device, BLOCK_SIZE=64)
        block_mask.full_kv_num_blocks[..., 2] = 2  # the last rows, though they are no whole block
        block_mask.full_kv_indices[..., 2, :] = torch.arange(3)
        block_mask.kv_num_blocks[..., 2] = 1
        block_mask.kv_indices[..., 2, 0] = 2

        def check(count):
            for _ in range(2):
                assert_matches(q, k, v, None, block_mask)
            assert evaluations == [3] * count

        check(1)
        shifts[10:20] = 3
        check(2)
        window[0] = 301
        check(3)


def test_rows_without_keys_and_padding_that_holds_nan(device):
    def mask_mod(b, h, i, j):
        return (i % 50 > 4) & (j < 90)

    q, k, v = inputs(device)
    block_mask = create_block_mask(mask_mod, None, None, 150, 150, device)
    for score_mod in (None, lambda s, b, h, i, j: s * 2):
        clean = flex_attention(q, k, v, score_mod, block_mask)
        dirty = (
            x.masked_fill(torch.arange(150, device=device)[:, None] >= 90, torch.nan)
            for x in (k, v)
        )
        out, lse = flex_attention(q, *dirty, score_mod, block_mask, return_lse=True)
        assert torch.equal(out, clean)
        assert not out[:, :, :5].any() and lse[:, :, :5].isneginf().all()
        assert all(x.isfinite().all() for x in torch.autograd.grad(out.sum(), (q, k, v)))


def test_masks_load_no_compiler(device, monkeypatch):
    monkeypatch.setattr(compiler, "image_of", None)
    block_mask = create_block_mask(causal, None, None, 150, 150, device)
    assert_matches(*inputs(device), same_score, block_mask)


# ---- Score functions ----


def smooth(s, b, h, i, j):
    x, d = s / 4, (i - j).float() / 150
    unit, positive = x.tanh() * 0.9, x * x + 0.5
    terms = [x.exp(), x.exp2(), x.expm1(), x.sin(), x.cos(), unit.tan(), x.sinh(), x.cosh()]
    terms += positive.log(), positive.log2(), positive.log10(), positive.log1p(), positive.sqrt()
    terms += positive.rsqrt(), unit.asin(), unit.acos(), x.atan(), x.atan2(positive), x.erf()
    terms += x.sigmoid(), positive**1.5, 2**x, positive**x, x**3, d / positive, 1 - x, -x
    terms += F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.softplus(x)
    terms += F.elu(x), positive.reciprocal(), x.square(), x.detach() * x, torch.add(x, d, alpha=2)
    return s + sum((n % 5 - 2) * term for n, term in enumerate(terms)) / 8


def piecewise(s, b, h, i, j):
    d = i - j
    terms = [s.abs(), s.relu(), F.leaky_relu(s, 0.1), s.clamp(-1, 0.5), s.clamp(min=d / 99)]
    terms += torch.maximum(s, d / 50), torch.min(s, d / 70), s.where(d % 3 == 0, -s), d.sign()
    terms += d // 7 / 9, d % -5, d.fmod(4), d.div(6, rounding_mode="trunc") / 9, (d / 4).floor() / 9
    terms += (d / 8).ceil() / 9, (d / 2).round() / 30, (d / 3).trunc() / 20, (d / 2) % 3, d / 2 // 9
    terms += (i & j) % 3, (i | j) % 5, (i ^ ~j) % 3, (i << 2) % 7, (d >> 2) % 3, d.abs() / 99, 2**h
    terms += (
        (i < j) ^ (b != h),
        ~(i <= 70) | (j >= 9),
        torch.logical_and(i > j, h),
        (d / 3).long() % 2,
    )
    terms += (d.abs().clamp(min=1).float().log2() * 2).int() / 9, (i.long() * 2**33 + j) % 7
    s = s.masked_fill(d == 5, -torch.inf)
    s += sum((n % 5 - 2) * term for n, term in enumerate(terms)) / 8
    return s


def with_tensors(device):
    """Each order of summing a gradient."""
    shapes = [(2, 400), (), (2,), (2, 150), (170,), (2, 150, 170), (8, 2)]
    tensors = relative, gain, slopes, rows, columns, dense, buckets = [
        learnt(device, *shape) for shape in shapes
    ]

    def score_mod(s, b, h, i, j):
        s = s * (1 + gain / 2 + rows[b][i] / 4) + relative[h, j - i] + slopes.exp()[h] * (i < j)
        s = s + columns[j] + dense[b, i, j] + buckets.T[h, ((i - j).abs() // 9).clamp(max=7)]
        return s + torch.tensor(0.5, device=s.device)

    return score_mod, tensors


@pytest.mark.parametrize("score_mod", [smooth, piecewise])
def test_operations_on_the_cpu(score_mod):
    torch.manual_seed(0)
    assert_matches(*inputs("cpu", torch.float64), score_mod, factor=1e7)


def test_tensors_on_the_cpu():
    torch.manual_seed(0)
    score_mod, tensors = with_tensors("cpu")
    block_mask = create_block_mask(causal, None, None, 150, 170, "cpu", BLOCK_SIZE=64)
    assert_matches(*inputs("cpu", keys=170, kv_heads=1), score_mod, block_mask, tensors, factor=2)


def test_vectors_on_the_cpu():
    torch.manual_seed(0)
    tensors = points, moved = learnt("cpu", 150, 3), learnt("cpu", 2, 150, 4)

    def score_mod(s, b, h, i, j):
        x, y, z = points[i] - points[j]
        s = (
            s * (1 + moved[h, i][1:].sum() / 9)
            + points[j] @ moved[b, i][:3]
            + x * y
            - F.logsigmoid(z)
        )
        s = s + (points[i] - points[j]).norm() * F.embedding(j, points).mean()
        return s + (points[i][:, None] * moved[b, j]).amax(0).prod() * (points[j] > 0).any()

    assert_matches(*inputs("cpu"), score_mod, learnt=tensors, factor=2)


@pytest.mark.emulated
def test_operations_fused(fused):
    dtypes = torch.bool, torch.uint8, torch.int8, torch.int16, torch.float16, torch.bfloat16
    tables = [torch.randint(2, (80,), device=fused).to(dtype) for dtype in (*dtypes, torch.float64)]

    def score_mod(s, b, h, i, j):
        loaded = sum(x[j].float() for x in tables) / 4
        return (smooth(s, b, h, i, j) + piecewise(s, b, h, i, j)) / 2 + loaded

    assert_matches(*inputs(fused, shape=(2, 2, 80, 16)), score_mod, factor=3)


@pytest.mark.emulated
def test_tensors_fused(fused, gpu_backend):
    """The decode family has no backward pass, so it leaves the choice free."""
    score_mod, tensors = with_tensors(fused)
    tracked = source_for(score_mod, fused, tracks=True)
    assert all(f"BY_{way}" in tracked.defines for way in ("ROW", "COLUMN", "DIAGONAL", "ELEMENT"))
    queries = 3 if gpu_backend == "decode" else 150
    q, k, v = inputs(fused, torch.float16, (2, 2, queries, 16), keys=170, kv_heads=1)
    with rapt.options(backend=gpu_backend), torch.set_grad_enabled(gpu_backend != "decode"):
        assert_matches(q, k, v, score_mod, learnt=tensors)


@pytest.mark.emulated
def test_a_fixed_bias_under_a_mask(fused, hopper):
    """A fixed table leaves the backward kernel plain, and fused. Most indices need no clamping."""
    block_mask = create_block_mask(causal, None, None, 270, 270, fused)
    table = torch.randn(540, device=fused)
    q, k, v = inputs(fused, torch.bfloat16, (1, 1, 270, 16))
    with rapt.options(backend="hopper"):
        assert_matches(q, k, v, lambda s, b, h, i, j: s + table[j - i + 270], block_mask)


@pytest.mark.parametrize(("dtype", "width"), [(torch.bfloat16, 128), (torch.float32, 160)], ids=str)
def test_a_learnt_bias_under_a_mask(fused, dtype, width):
    block_mask = create_block_mask(causal, None, None, 700, 700, fused)
    table = learnt(fused, 4, 1400)

    def score_mod(s, b, h, i, j):
        return s + table[h, j - i + 700]

    q, k, v = inputs(fused, dtype, (2, 4, 700, width), kv_heads=2)
    assert_matches(q, k, v, score_mod, block_mask, [table], factor=2)


@pytest.mark.emulated
def test_other_values_and_lengths_compile_nothing(fused):
    counts = []
    for length, slope in ((70, 0.5), (90, 2)):
        table = torch.randn(2, 2 * length, device=fused).T

        def score_mod(s, b, h, i, j):
            return s * slope + table[j - i + length, h]  # noqa: B023

        with rapt.options(backend="mma"), torch.no_grad():
            assert_matches(*inputs(fused, torch.float16, (1, 2, length, 16)), score_mod)
        counts.append(len(fused_calls._images))
    assert counts[0] == counts[1] > 0


def test_indices_out_of_range(device):
    table, (q, k, v) = torch.randn(100, device=device), inputs(device)
    if device == "cpu":
        with pytest.raises(IndexError, match="out of bounds"):
            flex_attention(q, k, v, lambda s, b, h, i, j: s + table[j])
    else:
        exact = uncompiled(q, k, v, lambda s, b, h, i, j: s + table[j.clamp(max=99)])[0]
        assert_near(flex_attention(q, k, v, lambda s, b, h, i, j: s + table[j]), exact)


def test_deterministic_gradients_of_captured_tensors(device):
    table, (q, k, v) = learnt(device, 300), inputs(device)

    def gradient():
        out = flex_attention(q, k, v, lambda s, b, h, i, j: s + table[(i - j) // 9])
        return torch.autograd.grad(out.square().sum(), table)[0]

    with rapt.options(deterministic=True):
        first = gradient()
        assert torch.equal(first, gradient())
    assert_near(gradient(), first, factor=3)


def test_memory_is_linear_on_the_cpu():
    class Largest(torch.utils._python_dispatch.TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.namespace == "rapt":
                with self:
                    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
                    return function.redispatch(keys, *args)
            result = function(*args, **(kwargs or {}))
            self.size = max(self.size, result.numel() if torch.is_tensor(result) else 0)
            return result

    (q, k, v), table = inputs("cpu", shape=(1, 1, 512, 4)), learnt("cpu", 1024)
    with Largest() as largest:
        flex_attention(q, k, v, lambda s, b, h, i, j: s + table[i - j]).sum().backward()
    assert largest.size == 64 * 512 and table.grad.any()


# ---- Arguments and errors ----


def test_scale_shared_keys_and_maxima(device):
    q, k, v = inputs(device)
    block_mask = create_block_mask(causal, 2, None, 150, 150, device)
    request = AuxRequest(lse=True, max_scores=True)
    out, aux = flex_attention(q, k[:1], v[:1, ..., :8], None, block_mask, 0.1, return_aux=request)
    for found, exact in zip(
        (out, *aux), uncompiled(q, k[:1], v[:1, ..., :8], None, causal, 0.1), strict=True
    ):
        assert_near(found, exact, factor=2)
    assert flex_attention(q, k, v, return_aux=AuxRequest())[1] == (None, None)
    with torch.autocast(device, torch.bfloat16):
        assert flex_attention(q, k, v, same_score).dtype == torch.bfloat16


@pytest.mark.parametrize("empty", [(0, 2, 5, 5), (1, 2, 0, 5), (1, 2, 5, 0)], ids=str)
def test_empty_calls(device, empty):
    q = torch.ones(*empty[:3], 8, device=device, requires_grad=True)
    k = torch.ones(*empty[:2], empty[3], 8, device=device, requires_grad=True)
    out = flex_attention(q, k, k, lambda s, b, h, i, j: s * 2)
    assert out.shape == q.shape and not out.any()
    assert not any(x.any() for x in torch.autograd.grad(out.sum(), (q, k)))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@pytest.mark.parametrize(
    ("score_mod", "words"),
    [
        (lambda s, b, h, i, j: s.lgamma(), "score_mod uses the operation lgamma"),
        (lambda s, b, h, i, j: torch.rand_like(s), "the operation rand_like"),
        (lambda s, b, h, i, j: s + torch.rand(()), "random"),
        (lambda s, b, h, i, j: s if i > j else -s, "a tensor's value in Python"),
        (lambda s, b, h, i, j: s.round(decimals=1), "round with these arguments"),
        (lambda s, b, h, i, j: torch.ones(3).add_(s)[0], "add_ on a captured tensor"),
        (lambda s, b, h, i, j: Reversed.apply(s), "autograd.Function of ReversedBackward"),
    ],
)
def test_what_cannot_be_translated_is_named(score_mod, words):
    with pytest.raises(NotImplementedError, match=words):
        flex_attention(*inputs("cpu"), score_mod)


def test_bad_arguments_are_named():
    q, k, v = inputs("cpu")
    block_mask = create_block_mask(causal, 3, None, 150, 150, "cpu")
    for arguments, keywords, words in [
        ((q[0], k, v), {}, "query .* rank 4"),
        ((q, k.int(), v), {}, "key has dtype torch.int32"),
        ((q, k[:, :1], v[:, :1]), {}, "key has 1 heads; .* enable_gqa"),
        ((q, k[..., :8], v), {}, "key has shape"),
        ((q, k, v[:, :, :9]), {}, "value has shape"),
        ((q[:, :, :9], k, v, None, block_mask), {}, r"lengths \(150, 150\); expected \(9, 150\)"),
        ((q, k, v, None, block_mask), {}, "block_mask has batch 3"),
        ((q, k, v, lambda *_: 1.0), {}, "score_mod returns a value of type float"),
        ((q, k, v), {"return_lse": True, "return_aux": AuxRequest()}, "both given"),
    ]:
        with pytest.raises(ValueError, match=words):
            flex_attention(*arguments, **keywords)


def test_derivatives_that_a_score_function_lacks_are_refused():
    q, k, v = inputs("cpu", shape=(1, 1, 5, 4))

    def attend(q):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s * 2)

    (gradient,) = torch.autograd.grad(attend(q).square().sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        gradient.sum().backward()
    with pytest.raises(NotImplementedError, match="forward mode"):
        torch.func.jvp(attend, (q,), (q,))


# ---- The compiler ----


def source_for(score_mod, device="cpu", tracks=False):
    function = tracing.trace_score(score_mod, torch.empty(0, device=device).device)
    tracked = tuple(tracks and x.requires_grad for x in function.tensors)
    layouts = source.layouts_of(function)
    return source.source_of(function.program, layouts, len(function.integers), tracked)


def test_no_name_or_value_of_the_users_enters_the_source():
    secret_table = torch.ones(31337)

    def secret_name(secret_score, b, h, i, j):
        return secret_score * 2.71828 + secret_table[i + 4242]

    text = "".join(source_for(secret_name))
    assert "READ_ONLY" in text
    assert not any(word in text for word in ("secret", "31337", "71828", "4242"))


def test_the_cache_on_disk(tmp_path, monkeypatch):
    compiled = []

    def compile_(text, options):
        compiled.append(text)
        return f"image {len(compiled)}".encode()

    def image(score_mod=same_score, architecture=90):
        return compiler.image_of(kernel, source_for(score_mod), architecture)

    kernel = next((name for name in compiler._recipes() if "score_mods" in name), None)
    if kernel is None:
        pytest.skip("the build has no GPU kernels")
    monkeypatch.setattr(compiler, "_compile", compile_)
    monkeypatch.setenv("RAPT_CACHE_DIR", str(tmp_path))
    assert image() == image() == b"image 1"
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-1])
    assert image() == image() == b"image 2"
    assert [image(architecture=80), image(lambda s, *_: -s)] == [b"image 3", b"image 4"]
    monkeypatch.setenv("RAPT_CACHE_DIR", str(file / "no folder"))
    assert image() == b"image 5"


@pytest.mark.parametrize("family", ["mma_f16", "mma_dq_f32", "decode", "hopper_f16", "hopper_dkv"])
def test_nvrtc_compiles_a_kernel_without_a_gpu(tmp_path, monkeypatch, family):
    names = (name for name in compiler._recipes() if "score_mods" in name)
    kernel = next((name for name in names if name.startswith(family)), None)
    if kernel is None or torch.version.cuda is None:
        pytest.skip("rapt or PyTorch is built without CUDA")
    monkeypatch.setenv("RAPT_CACHE_DIR", str(tmp_path))
    table = learnt("cpu", 9)
    tracked = source_for(lambda s, b, h, i, j: s + table[i - j], tracks="_d" in family)
    image = compiler.image_of(kernel, tracked, 90 if "hopper" in family else 80)
    assert image.startswith(b"\x7fELF") and kernel.encode() in image


def test_the_benchmarks_cases():
    for case in flex_cases():
        small = replace(case, batch=1, heads=2, kv_heads=2, queries=150, keys=150, width=16)
        measured = measure(replace(small, clock="synced", peers=(), rounds=1), "cpu", [])
        assert measured.results.keys() == {"rapt"} and 0 < measured.results["rapt"].error < 1e-2
