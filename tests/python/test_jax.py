"""rapt.jax, against JAX's own attention in fp32 on the CPU, and against Flax's."""

import ctypes
import inspect
import re
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import rapt
from conftest import WHY_NO_EMULATOR
from plain import assert_near
from rapt import _binding

jax = pytest.importorskip("jax", minversion="0.7")
jax.config.update("jax_num_cpu_devices", 4)
jnp, P = jax.numpy, jax.sharding.PartitionSpec
attention = rapt.jax.dot_product_attention

HERE = Path(__file__).parent
Q, K = (2, 20, 4, 16), (2, 28, 2, 16)
# XLA compiles in half the time without optimisations, but only for the CPU.
QUICK = {} if torch.cuda.is_available() else {"xla_backend_optimization_level": 0}
jit = partial(jax.jit, compiler_options=QUICK)


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    path = tmp_path_factory.mktemp("xla") / "shim.so"
    folders = [f"-I{jax.ffi.include_dir()}", f"-I{HERE.parents[1]}/python/binding"]
    command = ["cc", "-std=c11", "-shared", "-fPIC", *folders, HERE / "xla_shim.c", "-o", path]
    subprocess.run(command, check=True)
    library = ctypes.CDLL(path)
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    handler = pointer_of(_binding.xla_handlers()["CUDA"], None)
    ctypes.c_void_p.in_dll(library, "gpu_handler").value = handler
    jax.ffi.register_ffi_target("rapt_emulated", jax.ffi.pycapsule(library.as_if_on_gpu))
    return library


@pytest.fixture
def gpu(request, monkeypatch):
    """JAX's GPUs. For a test that is marked `emulated`, its CPUs may stand in."""
    if jax.default_backend() == "gpu":
        yield jax.devices()
        return
    if not request.node.get_closest_marker("emulated"):
        pytest.skip("JAX has no GPU")
    if WHY_NO_EMULATOR:
        pytest.skip(f"JAX has no GPU, and there is no emulator as {WHY_NO_EMULATOR}")
    request.getfixturevalue("shim")
    monkeypatch.setattr(rapt.jax._ffi, "_TARGET", "rapt_emulated")
    monkeypatch.setattr(rapt.jax._ffi, "_gpus", lambda: [0])
    rapt.jax._attention._attention.clear_cache()
    yield jax.devices()
    rapt.jax._attention._attention.clear_cache()


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Makes the first of each platform's devices the default, and gives them all."""
    devices = request.getfixturevalue("gpu") if request.param == "cuda" else jax.devices("cpu")
    with jax.default_device(devices[0]), jax.default_matmul_precision("highest"):
        yield devices


def normal(*shapes, dtype="float32"):
    generator = np.random.default_rng(0)
    return [generator.standard_normal(shape).astype(jnp.dtype(dtype)) for shape in shapes]


def scattered(*shape):
    """Key 0 stays, as JAX averages V for a query that sees no key."""
    return (np.random.default_rng(1).random(shape) < 0.6) | (np.arange(shape[-1]) == 0)


def assert_trees_near(actual, expected, dtype="float32"):
    for pair in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_near(*(torch.tensor(np.float64(x)) for x in pair), getattr(torch, dtype))


def with_gradients(function):
    def both(*inputs):
        out, pull_back = jax.vjp(function, *inputs)
        return out, pull_back(normal(out.shape, dtype="bfloat16")[0].astype(out.dtype))

    return both


def assert_like_jax(program, inputs, reference=None, compiler=jit):
    """`program` takes an attention function and the inputs. All of their gradients count too."""
    found = compiler(with_gradients(partial(program, attention)))(*inputs)
    with jax.default_device(jax.devices("cpu")[0]):
        theirs = partial(reference or program, jax.nn.dot_product_attention)
        expected = jit(with_gradients(theirs))(*(np.float32(x) for x in inputs))
    assert found[0].dtype == inputs[0].dtype
    assert_trees_near(found, expected, inputs[0].dtype.name)


def operations(function, *inputs):
    return jax.jit(function).lower(*inputs).as_text()


def test_the_structs_match_jaxlibs_header(shim):
    assert shim.as_if_on_gpu


def test_the_signature_begins_with_jaxs():
    ours, theirs = (
        [(x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()]
        for function in (attention, jax.nn.dot_product_attention)
    )
    assert ours[: len(theirs)] == theirs


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_gradients_with_a_bias_and_shared_heads(device, dtype):
    options = {"mask": scattered(2, 1, 20, 28), "scale": 0.3, "is_causal": True}
    with jax.numpy_dtype_promotion("strict"):
        assert_like_jax(lambda f, *x: f(*x, **options), normal(Q, K, K, (4, 20, 28), dtype=dtype))


@pytest.mark.parametrize(
    "options",
    [
        {"local_window_size": 9},
        {"local_window_size": (3, 2)},
        {"local_window_size": (-1, 9)},
        {"local_window_size": (5, 4), "is_causal": True},
        {"local_window_size": (8, 11), "key_value_seq_lengths": np.int32([28, 15])},
        {"key_value_seq_lengths": np.int32([99, 7]), "is_causal": True},
        {"query_seq_lengths": np.int32([3, 20]), "key_value_seq_lengths": np.int32([5, 28])},
        {"query_seq_lengths": np.int32([3, 0]), "mask": scattered(28)},
    ],
    ids=lambda options: re.sub(r"array\(.*?\)|[\s'{}]", "", str(options), flags=re.DOTALL),
)
def test_windows_and_lengths(device, options):
    theirs = {"mask": np.True_} | options  # JAX 0.8 overlooks a window that is the only mask
    assert_like_jax(lambda f, *x: f(*x, **options), normal(Q, K, K), lambda f, *x: f(*x, **theirs))


def test_the_residual_without_a_batch(device):
    inputs = normal(Q[1:], K[1:], K[1:])
    expected = jit(jax.nn.dot_product_attention)(*inputs)
    out, lse = attention(*inputs, return_residual=True)
    scores = np.einsum("qhd,khd->qhk", inputs[0], inputs[1].repeat(2, 1), dtype=float) / 4
    assert_trees_near((out, lse), (expected, np.log(np.exp(scores).sum(-1))))
    assert out.devices() == {device[0]}
    gradient = jax.grad(lambda q: attention(q, *inputs[1:], return_residual=True)[1].sum())
    assert not np.any(jit(gradient)(inputs[0]))


def test_queries_that_see_nothing_and_empty_arrays(device):
    q, k, v = normal(Q, K, K)
    k[1] = v[1] = np.nan
    out, lse = attention(q, k, v, key_value_seq_lengths=np.int32([28, 0]), return_residual=True)
    out, lse = np.asarray(out), np.asarray(lse)
    assert out[0].all() and not out[1].any() and (lse[1] == -np.inf).all()
    assert not np.any(attention(q, k[:, :0], v[:, :0]))
    out, (_, d_k, _) = jit(with_gradients(attention))(q[:, :0], k, v)
    assert out.shape == (2, 0, 4, 16) and not np.any(d_k)


def test_float64():
    config = jax.enable_x64 if hasattr(jax, "enable_x64") else jax.experimental.enable_x64
    q, k, v = normal(Q, K, K, dtype="float64")
    with config(True):
        assert_trees_near(attention(q, k, v), rapt.attention(q, k, v, layout="blhd"), "float64")


@pytest.mark.parametrize(
    ("batch", "axes", "loops"),
    [(1, (0, None, 1, None), False), (2, (0, 0, 0, None), True), (2, (None, None, None, 0), True)],
)
def test_vmap(device, batch, axes, loops):
    shapes = [(batch, *Q[1:]), (batch, *K[1:]), (batch, *K[1:]), (1, 4, 20, 28)]
    shapes = [
        x if at is None else (*x[:at], 3, *x[at:]) for x, at in zip(shapes, axes, strict=True)
    ]
    inputs = normal(*shapes, dtype="bfloat16")
    assert_like_jax(lambda f, *x: jax.vmap(f, axes)(*x), inputs)
    assert ("while" in operations(with_gradients(jax.vmap(attention, axes)), *inputs)) == loops


def test_gradients_of_each_example_under_nested_vmaps(device):
    def program(f, *inputs):
        gradient = jax.grad(lambda k, q, v: (f(q, k, v, is_causal=True) ** 2).sum())
        return jax.vmap(jax.vmap(gradient, (None, 0, 0)), (0, 0, None))(*inputs)

    inputs = normal((3, *K[1:]), (3, *Q), K)
    expected = jit(partial(program, jax.nn.dot_product_attention))(*inputs)
    assert_trees_near(jit(partial(program, attention))(*inputs), expected)


def test_scan_and_checkpoint(device):
    def program(f, q, keys):
        return jax.lax.scan(jax.checkpoint(lambda x, k: (f(x, k, k), None)), q, keys)[0]

    assert_like_jax(program, normal(Q, (2, *K)))


def test_shard_map_sums_the_gradients_of_what_shards_share(device):
    grid = np.reshape(device[:4], (2, 2)) if len(device) >= 4 else np.reshape(device[:1], (1, 1))
    split = P("batch", None, "heads")
    sharded = jax.shard_map(
        attention,
        mesh=jax.sharding.Mesh(grid, ("batch", "heads")),
        in_specs=(split, split, split, P()),
        out_specs=split,
    )
    inputs = normal(Q, K, K, (20, 28))
    assert_like_jax(lambda _, *x: sharded(*x), inputs, lambda f, *x: f(*x))
    compiled = jit(with_gradients(sharded)).lower(*inputs).compile()
    assert "all-gather" not in compiled.as_text()


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_sharded_inputs_without_shard_map(kind):
    kinds = (getattr(jax.sharding.AxisType, kind),)
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("batch",), axis_types=kinds)
    gradient = jax.grad(lambda f, *x: (f(*x) ** 2).sum(), (1, 2, 3))
    inputs = normal(Q, K, K)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jit(partial(gradient, jax.nn.dot_product_attention))(*inputs)
    with jax.set_mesh(mesh):
        found = jit(partial(gradient, attention))(*jax.device_put(inputs, P("batch")))
    assert_trees_near(found, expected)


def test_nothing_is_copied_and_a_constant_bias_has_no_gradient(device):
    q, k, v, bias = normal(Q, K, K, (1, 4, 20, 28), dtype="bfloat16")
    inputs = jax.device_put((q, k, v, bias, q), device[0])

    def step(q, k, v, bias, d_out):
        out, pull_back = jax.vjp(partial(attention, bias=bias, is_causal=True), q, k, v)
        return out, pull_back(d_out)

    text = jax.jit(step).lower(*inputs).compile().as_text()
    assert text.count('custom_call_target="rapt_attention"') == 2
    assert "d_q =" in text and "d_bias =" not in text
    assert not re.search(r" (copy|transpose|fusion|convert)\(", text)


@pytest.mark.emulated
@pytest.mark.parametrize("backend", ["decode", "hopper", "mma"])
def test_each_gpu_backend_on_keys_that_vmap_repeats(gpu, backend):
    if backend == "hopper" and "sm_90," not in _binding.describe_device(1, 0):
        pytest.skip("the GPU is not a Hopper")

    def program(f, queries, k, v):
        one = partial(f, key=k, value=v, mask=scattered(9, 600))
        return jax.vmap(lambda q, n: one(q, key_value_seq_lengths=n))(queries, lengths)

    inputs = normal((2, 9, 2, 64), (600, 1, 64), (600, 1, 64), dtype="bfloat16")
    lengths = np.int32([[600], [77]])
    with rapt.options(backend=backend):
        assert_like_jax(program, inputs)


@pytest.mark.parametrize("captured", [False, True])
def test_long_calls_keep_their_place_in_the_stream(gpu, captured):
    def program(f, x, w):
        for _ in range(2):
            x = x + f(x @ w, x, x, is_causal=True, scale=0.01)
        return x

    flag = (
        {"xla_gpu_graph_min_graph_size": 1} if captured else {"xla_gpu_enable_command_buffer": ""}
    )

    def compiler(function):
        compiled = jax.jit(function, compiler_options=flag)
        # Earlier runs leave other values behind, and a graph that holds other addresses.
        return lambda *x: [compiled(*(y / i for y in map(jnp.asarray, x))) for i in (3, 2, 1)][-1]

    x, w = normal((1, 1100, 4, 128), (128, 128), dtype="float16")
    assert_like_jax(program, (x, w / np.float16(8)), compiler=compiler)


@pytest.mark.emulated
def test_the_handler_uses_the_gpu_that_xla_names(gpu, shim, monkeypatch):
    if gpu[0].platform == "gpu":
        out = attention(*jax.device_put(normal(Q, K, K), gpu[-1]))
        assert out.devices() == {gpu[-1]} and np.all(out)
        return
    monkeypatch.setattr(ctypes.c_int32.in_dll(shim, "gpu_index"), "value", 5)
    with pytest.raises(RuntimeError, match="device_index is 5"):
        attention(*normal(Q, K, K)).block_until_ready()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"key": np.ones((1, 28, 2, 16), "f")}, "key is .* expected"),
        ({"value": np.ones(K, "float16")}, "value is float16"),
        ({"value": np.ones((2, 27, 2, 16), "f")}, r"v has shape \(2, 27, 2, 16\)"),
        ({"mask": np.zeros(28, "f")}, "mask has dtype float32"),
        ({"query": np.ones(Q, "int8")}, "query has dtype int8"),
        ({"mask": np.ones((3, 1, 1, 1), bool)}, "mask has shape"),
        ({"bias": np.ones((1,) * 5, "f")}, "bias has rank 5"),
        ({"query_seq_lengths": np.int32([1])}, "query_seq_lengths is int32"),
        ({"local_window_size": (1, 2, 3)}, "local_window_size is"),
        ({"implementation": "triton"}, "implementation is 'triton'"),
        ({"dropout_rate": 0.1}, "broadcast_dropout is True"),
        ({"dropout_rate": 0.1, "broadcast_dropout": False}, "dropout_rng is None"),
        ({"module": object()}, "module is given"),
    ],
)
def test_refusals(change, words):
    with pytest.raises(ValueError, match=words):
        attention(**dict(zip(("query", "key", "value"), normal(Q, K, K), strict=True)) | change)


def test_refusals_while_tracing_and_running():
    inputs = jax.device_put(normal(Q, K, K), jax.devices("cpu")[0])
    with pytest.raises(TypeError, match="scale is traced"):
        jax.grad(lambda scale: attention(*inputs, scale=scale).sum())(1.0)
    with rapt.options(backend="mma"), pytest.raises(Exception, match="mma"):
        attention(*inputs).block_until_ready()


@pytest.mark.emulated
def test_dropout_follows_its_key_in_both_passes(device):
    def weights(key, v):
        options = {"dropout_rate": 0.25, "broadcast_dropout": False, "dropout_rng": key}
        out, pull_back = jax.vjp(lambda v: attention(0 * v, 0 * v, v, **options), v)
        return out, pull_back(v)[0]

    eye = np.tile(np.eye(32, dtype="f")[:, None], (2, 1, 2, 1))  # so out is P, and d_v is P^T
    keys = jax.vmap(jax.random.key)(np.uint32([1, 1, 2]))
    out, d_v = map(np.asarray, jit(jax.vmap(weights, (0, None)))(keys, eye))
    assert_trees_near((out, d_v), [(x != 0) / 24 for x in (out, out.swapaxes(2, 4))])
    assert (out[0] == out[1]).all() and (out[0] != out[2]).any() and (out[0, 0] != out[0, 1]).any()
    assert abs((out == 0).mean() - 0.25) < 0.02


def test_linen(device):
    nn = pytest.importorskip("flax.linen")
    (x,) = normal((2, 3, 10, 16))
    mask = nn.make_causal_mask(x[:, :1, :, 0])
    layer = partial(nn.MultiHeadDotProductAttention, 2, use_bias=False, dropout_rate=0.5)
    weights = jit(layer(deterministic=True).init)(jax.random.key(0), x)
    found, expected = (
        jit(with_gradients(partial(layer(**options).apply, mask=mask, deterministic=True)))(
            weights, x
        )
        for options in ({"attention_fn": attention}, {})
    )
    assert_trees_near(found, expected)
    train = partial(layer(attention_fn=attention).apply, weights, deterministic=False)
    with pytest.raises(ValueError, match="broadcast_dropout is True"):
        jax.eval_shape(train, x, rngs={"dropout": jax.random.key(1)})


def test_nnx_decodes(device):
    nnx = pytest.importorskip("flax.nnx")
    (x,) = normal((2, 3, 16))

    def decode(x, **options):
        layer = nnx.MultiHeadAttention(2, 16, decode=True, rngs=nnx.Rngs(0), **options)
        layer.init_cache(x.shape)
        return [layer(x[:, i : i + 1]) for i in range(3)]

    assert_trees_near(jit(partial(decode, attention_fn=attention))(x), jit(decode)(x))
