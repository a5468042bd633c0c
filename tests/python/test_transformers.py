"""The two functions that transformers calls: one makes masks, and the other attends."""

import copy
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import rapt
from plain import assert_near, assert_same_gradients, normal, plain_attention

transformers = pytest.importorskip("transformers")
masking = pytest.importorskip("transformers.masking_utils")

LAYER = torch.nn.Identity()
LOWEST = torch.finfo(torch.float32).min


@pytest.fixture(autouse=True)
def registered():
    rapt.transformers.register()


def attend(q, k, v, mask=None, layer=LAYER, **keywords):
    out, _ = transformers.AttentionInterface()["rapt"](layer, q, k, v, mask, **keywords)
    return out.transpose(1, 2)


def masks(device, queries=3, keys=4, q_offset=1, **request):
    """rapt's mask and eager's, for a batch of 2."""
    request |= {"batch_size": 2, "kv_length": keys, "device": device, "dtype": torch.float32}
    request |= {"q_length": queries, "q_offset": q_offset}
    if "q_length" not in masking.eager_mask.__code__.co_varnames:
        del request["q_length"], request["q_offset"]
        request["cache_position"] = torch.arange(queries, device=device) + q_offset
    return [transformers.AttentionMaskInterface()[name](**request) for name in ("rapt", "eager")]


def tensors(device, queries=3, keys=4, **options):
    return normal((2, 4, queries, 8), (2, 2, keys, 8), (2, 2, keys, 8), device=device, **options)


def test_a_model_that_computes_with_the_mask_finds_eagers(device):
    padding = torch.tensor([[False, True, True, True]] * 2, device=device)
    ours, eager = masks(device, attention_mask=padding)
    assert (ours.shape, ours.dtype) == (eager.shape, eager.dtype)
    assert torch.equal(torch.zeros(4, device=device) + ours, eager)
    assert torch.equal(torch.cat([ours, ours.data]), torch.cat([eager, eager]))
    assert torch.equal(ours.to(torch.float64), eager.double())


def test_questions_about_a_mask_do_not_build_it(device):
    ours, eager = masks(device)
    # Checkpointing calls get_device, though only on a GPU.
    for name in ("get_device", "size", "ndimension", "nelement", "element_size", "is_signed"):
        assert getattr(ours, name)() == getattr(eager, name)()
        assert ours.elements is None, name
    assert ours.is_same_size(eager)
    assert ours.elements is None


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_edit_in_place_reaches_the_attention(device, mode):
    q, k, v = tensors(device)
    with mode():
        ours, eager = masks(device)
        for mask in (ours, eager):
            mask[:, 0][..., 1] = LOWEST
        assert_near(attend(q, k, v, ours), plain_attention(q, k, v, bias=eager))


def test_a_mask_keeps_the_length_that_its_cache_had(device):
    q, k, v = tensors(device, keys=9)
    length = torch.tensor(2, device=device)
    ours, eager = masks(device, keys=9, q_offset=length)
    length += 3
    assert_near(attend(q, k, v, ours), plain_attention(q, k, v, bias=eager))
    assert torch.equal(ours, eager)


def test_every_step_on_a_static_cache_has_a_length(device):
    for place in range(4):
        ours, _ = masks(device, 1, 4, place, allow_is_causal_skip=False)
        assert ours.keywords["k_lengths"].tolist() == [place + 1] * 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_mask_that_checkpointing_saves(device, reentrant):
    q, k, v = tensors(device, grad=True)
    ours, eager = masks(device)
    checkpoint(attend, q, k, v, ours, use_reentrant=reentrant).square().sum().backward()
    (expected,) = torch.autograd.grad(plain_attention(q, k, v, bias=eager).square().sum(), k)
    assert_near(k.grad, expected)
    assert ours.elements is None


def test_a_mask_that_outlives_a_compiled_graph(device):
    def step(q, k, v, documents):
        packed = masking.packed_sequence_mask_function(documents)
        function = masking.and_masks(masking.causal_mask_function, packed)
        ours, eager = masks(device, 4, 4, 0, mask_function=function)
        torch._dynamo.graph_break()
        return attend(q, k, v, ours), ours + 0, eager

    q, k, v = tensors(device, queries=4)
    documents = torch.tensor([[0, 0, 1, 1], [0, 1, 1, 1]], device=device)
    out, computed, eager = torch.compile(step, backend="eager")(q, k, v, documents)
    assert_near(out, plain_attention(q, k, v, bias=eager))
    assert torch.equal(computed, eager)


@pytest.mark.parametrize("pattern", ["causal", "window", "both ways", "chunks", "unknown"])
@pytest.mark.parametrize(
    ("queries", "q_offset", "kv_offset"), [(8, 0, 0), (3, 0, 0), (3, 2, 0), (1, 9, 2), (4, 8, 2)]
)
def test_every_place_of_the_queries(device, pattern, queries, q_offset, kv_offset):
    if pattern == "both ways" and not hasattr(masking, "sliding_window_bidirectional_overlay"):
        pytest.skip("this transformers has no bidirectional windows")
    starts = torch.tensor([0, 1], device=device)
    function = {
        "causal": lambda: masking.causal_mask_function,
        "window": lambda: masking.sliding_window_causal_mask_function(3),
        "both ways": lambda: masking.sliding_window_bidirectional_mask_function(2),
        "chunks": lambda: masking.chunked_causal_mask_function(3, starts),
        "unknown": lambda: masking.and_masks(
            masking.causal_mask_function, lambda batch, head, query, key: key % 2 == 0
        ),
    }[pattern]()
    padding = torch.arange(10, device=device) >= starts[:, None]
    request = {"mask_function": function, "attention_mask": padding, "kv_offset": kv_offset}
    ours, eager = masks(device, queries, 8, q_offset, **request)
    inputs = tensors(device, queries, 8, grad=True)
    assert_same_gradients(attend(*inputs, ours), plain_attention(*inputs, mask=eager == 0), inputs)


def test_without_a_mask_only_a_layer_that_says_so_is_causal(device):
    q, k, v = tensors(device, queries=4)
    assert_near(attend(q, k, v), plain_attention(q, k, v))
    assert_near(
        attend(q, k, v, layer=SimpleNamespace(is_causal=True), sliding_window=2),
        plain_attention(q, k, v, causal=True, window=(1, None)),
    )


@pytest.mark.parametrize("shape", [(4,), (2, 4, 3, 1)])
def test_sinks(device, shape):
    q, k, v = tensors(device, grad=True)
    (sinks,) = normal(shape, device=device, grad=True)
    scores = q.double() @ k.double().repeat_interleave(2, 1).mT * 8**-0.5
    column = sinks.double().view(-1, 4, sinks.numel() // 8 or 1, 1).expand(2, 4, 3, 1)
    weights = torch.cat([scores, column], -1).softmax(-1)[..., :-1]
    expected = weights @ v.double().repeat_interleave(2, 1)
    assert_same_gradients(attend(q, k, v, sinks=sinks), expected, (q, k, v, sinks))


def test_indices_select_among_the_keys_that_the_mask_shows(device):
    q, k, v = tensors(device)
    indices = torch.tensor([[[0, 3], [2, -1], [1, 3]]] * 2, device=device, dtype=torch.int32)
    shown = torch.tensor([[1, 0, 0, 0], [0, 0, 1, 0], [0, 1, 0, 1]], device=device).bool()
    out = attend(q, k, v, masks(device)[0], indices=indices)
    assert_near(out, plain_attention(q, k, v, mask=shown))


@pytest.fixture
def listed_calls(monkeypatch):
    """For each call that the adapter makes, whether it has indices."""
    adapter, calls = import_module("rapt.transformers._attention"), []
    monkeypatch.setattr(
        adapter,
        "attention",
        lambda *x, **more: calls.append("indices" in more) or rapt.attention(*x, **more),
    )
    return calls


@pytest.mark.parametrize("trains", [False, True])
def test_short_lists_are_passed_on_unless_gradients_are_needed(device, trains, listed_calls):
    q, k, v = tensors(device, queries=1, keys=40, dtype=torch.float16, grad=trains)
    indices = torch.tensor([[[7, 3, 7, -5, 40, 31]], [[0, 1, 2, 29, -1, -1]]], device=device)
    shown = torch.zeros(2, 1, 1, 40, dtype=torch.bool, device=device)
    shown[0, ..., [3, 7]] = shown[1, ..., [0, 1, 2, 29]] = True  # a static cache holds 30 keys
    mask = masks(device, queries=1, keys=40, q_offset=29, allow_is_causal_skip=False)[0]
    assert_near(attend(q, k, v, mask, indices=indices), plain_attention(q, k, v, mask=shown))
    assert listed_calls == [not trains]


@pytest.mark.parametrize("name", ["deepseek_v32", "glm_moe_dsa"])
def test_a_sparse_model_decodes_from_its_lists(device, name, listed_calls):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {name}")
    config = import_module("tiny_models").shrunk(transformers.AutoConfig.for_model(name))
    prompts = {n: x.to(device) for n, x in import_module("tiny_models").left_padded().items()}
    options = {"max_new_tokens": 3, "do_sample": False, "eos_token_id": None, "output_logits": True}
    logits = []
    for implementation in ("rapt", "eager"):
        torch.manual_seed(0)
        load = transformers.AutoModelForCausalLM.from_config
        model = load(copy.deepcopy(config), attn_implementation=implementation).to(device).eval()
        result = model.generate(**prompts, **options, return_dict_in_generate=True)
        logits.append(torch.stack(result.logits))
    assert_near(*logits, factor=10)
    layers = config.num_hidden_layers
    assert listed_calls == [False] * layers + [True] * 2 * layers


def test_offsets_count_through_the_rows_of_a_batch(device):
    q, k, v = tensors(device, queries=4)
    offsets = torch.tensor([0, 1, 4, 6, 8], device=device)
    given = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    documents = torch.tensor([[0, 1, 1, 1], [0, 0, 1, 1]], device=device)
    together = documents[:, None, :, None] == documents[:, None, None, :]
    assert_near(attend(q, k, v, **given), plain_attention(q, k, v, mask=together))
    with pytest.raises(ValueError, match="cu_seq_lens_q"):
        attend(q, k, v, together, **given)


@pytest.mark.parametrize("name", ["block_indices", "head_mask", "never_heard_of"])
def test_a_keyword_that_is_not_served_is_refused_by_name(name):
    q, k, v = tensors("cpu")
    assert torch.equal(attend(q, k, v, **{name: None}), attend(q, k, v))
    with pytest.raises(TypeError, match=name):
        attend(q, k, v, **{name: torch.ones(2)})


def test_attention_weights_are_refused_until_the_model_is_eager():
    sizes = {"n_embd": 8, "n_head": 1, "n_layer": 1, "vocab_size": 9}
    config = transformers.GPT2Config(**sizes)
    model = transformers.AutoModel.from_config(config, attn_implementation="rapt")
    ids = torch.ones(1, 3, dtype=torch.long)
    with pytest.raises(ValueError, match="output_attentions"):
        model(ids, output_attentions=True)
    with pytest.raises(ValueError, match="output_attentions"):
        attend(*tensors("cpu"), output_attentions=True)
    model.set_attn_implementation("eager")
    assert model(ids, output_attentions=True).attentions[0].shape == (1, 1, 3, 3)
    config = transformers.GPT2Config(**sizes, output_attentions=True)
    with pytest.raises(ValueError, match="output_attentions"):
        transformers.AutoModel.from_config(config, attn_implementation="rapt")


def test_an_old_transformers_is_refused(monkeypatch):
    monkeypatch.setattr(rapt.transformers.transformers, "__version__", "4.52.4")
    with pytest.raises(ImportError, match=r"version 4\.52\.4"):
        rapt.transformers.register()
