"""`rapt.append` with slots, positions and FP8 caches."""

import pytest
import torch

import rapt
from plain import FLOATS, assert_near, normal
from test_caches import rotate

FP8 = torch.float8_e4m3fn


def quantised(x, scale):
    """On the CPU, as PyTorch on a GPU multiplies by a number's reciprocal."""
    scale = torch.as_tensor(scale).cpu()[..., None, None]
    return (x.cpu().float() / scale).clamp(-448, 448).to(FP8)


def assert_same_bits(found, expected):
    """Any NaN stands for any other."""
    found, expected = found.cpu().double(), expected.cpu().double()
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(found.nan_to_num().signbit(), expected.nan_to_num().signbit())


def by_slot(cache):
    """(heads, slots, width)."""
    return cache.double().transpose(0, 1).flatten(1, 2)


def hard_numbers(dtype):
    """Every 16-bit number, or each tie between FP8 numbers with its neighbours."""
    if dtype != torch.float32:
        return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    steps = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (steps[1:] + steps[:-1]) / 2
    ends = torch.tensor([464, 480, 3e38, torch.inf, torch.nan, 1e-40, 2**-11])
    x = torch.cat([steps, ties, ties.nextafter(steps[1:]), ties.nextafter(steps[:-1]), ends])
    return torch.cat([x, -x])


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("k_scale", "v_scale"), [(None, 0.3), (4, torch.tensor([0.011, 7.0]))])
@pytest.mark.parametrize("step", [1, 2])
def test_quantisation_is_pytorchs(device, dtype, k_scale, v_scale, step):
    numbers = hard_numbers(dtype).to(device).repeat_interleave(step)[::step]
    new = numbers.view(1, 1, -1, 128).expand(1, 2, -1, -1)
    k, v = torch.zeros(2, *new.shape, device=device).to(FP8)
    scales = {"k_scale": k_scale, "v_scale": v_scale if k_scale is None else v_scale.to(device)}
    rapt.append(k, v, new, new, torch.zeros(1, dtype=torch.int32, device=device), **scales)
    assert_same_bits(k, quantised(new, k_scale or 1))
    assert_same_bits(v, quantised(new, v_scale))


@pytest.mark.emulated
def test_packed_sequences_have_their_own_scales(device):
    (new,) = normal((1, 2, 5, 16), dtype=torch.float16, device=device)
    k, v = torch.zeros(2, 2, 2, 3, 16, device=device).to(FP8)
    offsets, scales = torch.tensor([0, 3, 5], device=device), torch.rand(2, 2, device=device) + 0.1
    rapt.append(
        k, v, new, new, slots=torch.arange(5, device=device), offsets=offsets, v_scale=scales
    )
    assert_same_bits(v[0], quantised(new[0, :, :3], scales[0]))
    assert_same_bits(v[1, :, :2], quantised(new[0, :, 3:], scales[1]))


LAYOUTS = {
    "dense": lambda new, *shape: new(*shape),
    "misaligned": lambda new, *shape: new(*shape[:-1], shape[-1] + 1)[..., 1:],
    "strided": lambda new, *shape: new(*shape[:-1], 2 * shape[-1])[..., ::2],
    "token-major": lambda new, b, h, n, d: new(b, n, h, d).transpose(1, 2),
}


@pytest.mark.emulated
@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, torch.float32, FP8])
@pytest.mark.parametrize("width", [13, 136])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_slots_into_the_halves_of_rows(device, cache_dtype, width, layout):
    def make(dtype, *shape):
        return LAYOUTS[layout](lambda *x: normal(x, dtype=dtype, device=device)[0], *shape)

    rows = make(cache_dtype, 4, 3, 5, 2 * width)  # as in vLLM
    k, v = (make(torch.bfloat16, 2, 3, 4, width) for _ in "kv")
    slots = torch.tensor([[19, -1, 0, 7], [-1, 5, 4, 12]], device=device)
    expected, new = by_slot(rows), by_slot(torch.cat([k, v], -1).to(cache_dtype))
    expected[:, slots[slots >= 0]] = new[:, slots.flatten() >= 0]
    assert rapt.append(*rows.chunk(2, -1), k, v, slots=slots) is None
    assert_same_bits(by_slot(rows), expected)


@pytest.mark.emulated
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("width", "pairs"), [(7, 3), (21, 5), (40, 12), (64, 32), (300, 144)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("layout", ["dense", "strided"])
def test_rotation_by_positions(device, interleaved, width, pairs, dtype, layout):
    q, k, v = (
        LAYOUTS[layout](lambda *x: normal(x, dtype=dtype, device=device)[0], 1, heads, 4, width)
        for heads in (3, 2, 2)
    )
    (angles,) = normal((30, pairs), device=device)
    positions, slots = torch.tensor([[29, 0, 8, 8], [2, 3, -1, 0]], device=device)
    rotary = {"cos": angles.cos(), "sin": angles.sin(), "interleaved": interleaved}
    rotary["positions"] = positions
    turned_q, turned_k = (
        rotate(x.double(), angles[positions].double(), interleaved) for x in (q, k)
    )

    caches = k.new_zeros(2, 1, 2, 4, width)
    lengths, found = rapt.append(*caches, k, v, slots=slots, q=q, **rotary)
    assert lengths is None
    assert_near(found, turned_q)
    assert_near(caches[0][:, :, [2, 3, 0]], turned_k[:, :, [0, 1, 3]])
    assert torch.equal(caches[1][:, :, [2, 3, 0]], v[:, :, [0, 1, 3]])
    assert not caches[..., 1, :].any()

    assert rapt.append(*caches, k, v, slots.new_zeros(1), **rotary).tolist() == [4]
    assert_near(caches[0], turned_k)


@pytest.mark.emulated
def test_keys_are_rotated_before_they_are_quantised(device):
    """Quarter turns are exact."""
    (k,) = normal((1, 2, 3, 32), dtype=torch.bfloat16, device=device)
    caches, sin = torch.zeros(2, *k.shape, device=device).to(FP8), torch.ones(3, 16, device=device)
    start = torch.zeros(1, dtype=torch.int32, device=device)
    rapt.append(*caches, k, k, start, cos=sin * 0, sin=sin, k_scale=0.3)
    assert_same_bits(caches[0], quantised(torch.cat([-k[..., 16:], k[..., :16]], -1), 0.3))


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("slot", "position", "words"),
    [
        (8, 0, "slots holds 8"),
        (-2, 0, "slots holds -2"),
        (2**32 + 1, 0, "slots holds 4294967297"),
        (1, 3, "positions holds 3"),
        (1, -1, "positions holds -1"),
    ],
)
def test_out_of_range(device, on_gpu, slot, position, words):
    memory, new = torch.zeros(2, 4, 1, 4, 8, device=device), torch.ones(1, 1, 2, 8, device=device)
    slots, positions = torch.tensor([[6, slot], [0, position]], device=device)
    table = torch.ones(3, 4, device=device)
    call = {"slots": slots, "positions": positions, "cos": table, "sin": table}
    if on_gpu:
        rapt.append(*memory[:, 1:3], new, new, **call)
        assert memory.any(-1).nonzero().tolist() == [[0, 2, 0, 2], [1, 2, 0, 2]]
    else:
        with pytest.raises(ValueError, match=words):
            rapt.append(*memory[:, 1:3], new, new, **call)
        assert not memory.any()


def test_compiled(device):
    def step(k_cache, v_cache):
        rotary = {"positions": slots, "cos": cos, "sin": sin, "q": new}
        return rapt.append(
            k_cache, v_cache, new, new, slots=slots, k_scale=0.3, v_scale=scale, **rotary
        )

    new, cos, sin, scale = normal((1, 2, 3, 8), (4, 4), (4, 4), (2,), device=device)
    slots = torch.tensor([3, 0, 1], device=device)
    caches = [torch.zeros(1, 2, 4, 8, device=device).to(FP8) for _ in range(4)]
    lengths, q = torch.compile(step, backend="aot_eager", fullgraph=True)(*caches[:2])
    assert lengths is None and torch.equal(q, step(*caches[2:])[1])
    assert_same_bits(torch.cat(caches[:2]), torch.cat(caches[2:]))


def test_operator_takes_its_first_arguments_alone():
    caches, new = torch.zeros(2, 1, 1, 4, 8), torch.ones(1, 1, 1, 8)
    arguments = *caches, new, new, torch.tensor([2]), *[None] * 5, False
    assert torch.ops.rapt.append(False, *arguments)[0].tolist() == [3]
    assert caches[..., 0].flatten().tolist() == [0, 0, 1, 0] * 2


TABLES = dict.fromkeys(("cos", "sin"), torch.ones(4, 4))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"slots": None}, TypeError, "k_lengths is None"),
        ({"k_lengths": torch.tensor([0])}, ValueError, "slots is given with k_lengths"),
        ({"pages": torch.tensor([[0]])}, ValueError, "slots is given with k_lengths, pages"),
        ({"slots": torch.arange(3)}, ValueError, "slots has shape"),
        ({"slots": torch.arange(2.0)}, ValueError, "slots has dtype"),
        ({"positions": torch.arange(2)}, ValueError, "positions is given; expected cos"),
        (TABLES, ValueError, "slots and cos are given; expected positions"),
        (TABLES | {"positions": torch.arange(3)}, ValueError, "positions has shape"),
        ({"k_scale": 0.0}, ValueError, "k_scale is 0"),
        ({"k_scale": torch.ones(3)}, ValueError, "k_scale has shape"),
        ({"v_scale": 2.0}, ValueError, "v_scale is given for a cache of float32"),
        ({"k_scale": torch.ones(1).requires_grad_()}, NotImplementedError, "k_scale requires"),
        ({"k": torch.ones(1, 2, 2, 8).to(FP8)}, ValueError, "k has dtype float8_e4m3fn"),
    ],
)
def test_errors(change, error, words):
    caches = torch.zeros(1, 2, 4, 8).to(FP8), torch.zeros(1, 2, 4, 8)
    call = dict.fromkeys("kv", torch.ones(1, 2, 2, 8)) | {"slots": torch.arange(2)}
    with pytest.raises(error, match=f"^{words}"):
        rapt.append(*caches, **call | change)
    assert not any(x.float().any() for x in caches)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_threads_share_packed_tokens(dtype):
    """Float64 takes the plain loops, on one thread."""
    q, k, v = normal(*[(1, 8, 203, 128)] * 3, dtype=dtype)
    (angles,) = normal((160, 48), dtype=torch.promote_types(dtype, torch.float32))
    offsets, lengths = torch.tensor([2, 152, 152, 153, 200]), torch.tensor([7, 0, 159, 30])
    caches = k.new_zeros(2, 4, 8, 160, 128)
    threads = torch.get_num_threads()
    torch.set_num_threads(5)
    try:
        new_lengths, turned_q = rapt.append(
            *caches, k, v, lengths, offsets=offsets, cos=angles.cos(), sin=angles.sin(), q=q
        )
    finally:
        torch.set_num_threads(threads)
    assert new_lengths.tolist() == [157, 0, 160, 77]
    assert not turned_q[:, :, [0, 1, 200, 201, 202]].any()
    for i in (0, 2, 3):
        new, held = slice(*offsets[i : i + 2]), slice(lengths[i], new_lengths[i])
        for found, x in ((turned_q[0, :, new], q), (caches[0, i, :, held], k)):
            assert_near(found, rotate(x[0, :, new].double(), angles[held].double(), False))
        assert torch.equal(caches[1, i, :, held], v[0, :, new])
    assert caches.any(-1).sum() == 2 * 8 * 198
