"""Whole models give their stock results, and rapt serves their attention."""

import functools
import itertools
import os

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import rapt
from plain import assert_near

transformers = pytest.importorskip("transformers")
pretrained = pytest.mark.skipif(
    os.environ.get("HF_HUB_OFFLINE") == "1", reason="it downloads a model"
)
SMALL = {
    "vocab_size": 99,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SMALL),
    "gemma2": lambda: transformers.Gemma2Config(
        **SMALL, sliding_window=5, attn_logit_softcapping=1.0
    ),
    "gpt-oss": lambda: transformers.GptOssConfig(
        **SMALL, sliding_window=5, num_local_experts=2, num_experts_per_tok=2
    ),
}
LOCAL_CONFIGS = {
    "modernbert": lambda: transformers.ModernBertConfig(**SMALL, local_attention=6, pad_token_id=0),
    "llama4": lambda: transformers.Llama4TextConfig(
        **SMALL, attention_chunk_size=5, intermediate_size_mlp=64, num_local_experts=2
    ),
}


def summary_of(fields):
    """Holds no tensor: those made inside a compiler's CUDA graph must not outlive it."""
    summary = {name: x.shape for name, x in fields.items() if isinstance(x, torch.Tensor)}
    if "q_offsets" in summary:
        summary["q_offsets"] = fields["q_offsets"].tolist()
    return summary


@pytest.fixture(autouse=True)
def calls(monkeypatch, request):
    """A summary of each call that reached the C library. A test must cause some."""
    for name in {"device", "gpu"}.intersection(request.fixturenames):
        request.getfixturevalue(name)  # which may skip
    rapt.transformers.register()
    seen, attention = [], rapt._binding.attention
    monkeypatch.setattr(
        rapt._binding,
        "attention",
        lambda fields, *rest: (seen.append(summary_of(fields)), attention(fields, *rest)),
    )
    yield seen
    assert seen


def both(name, device, kind=transformers.AutoModelForCausalLM):
    for implementation in ("rapt", "eager"):
        torch.manual_seed(0)
        config = (CONFIGS | LOCAL_CONFIGS)[name]()
        yield kind.from_config(config, attn_implementation=implementation).to(device).eval()


def assert_no_full_mask(calls):
    for call in calls:
        assert "bias" not in call
        assert "mask" not in call or call["mask"][2] == 1


def left_padded(device, length=12):
    ids = torch.randint(3, 99, (2, length), device=device)
    return ids, torch.arange(length, device=device) >= torch.tensor([[0], [4]], device=device)


def logits_of(model, ids, mask, **options):
    options = {"max_new_tokens": 4, "disable_compile": True, "pad_token_id": 0} | options
    result = model.generate(
        ids, attention_mask=mask, return_dict_in_generate=True, output_logits=True, **options
    )
    return torch.stack(result.logits)


def packed(device, rows):
    """Inputs whose rows hold documents of these lengths, and the offsets of those."""
    positions = torch.tensor([[i for n in row for i in range(n)] for row in rows], device=device)
    offsets = torch.tensor([0, *(n for row in rows for n in row)], device=device).cumsum(0).int()
    ids = torch.randint(3, 99, positions.shape, device=device)
    inputs = {"input_ids": ids, "position_ids": positions, "use_cache": False}
    return inputs, {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}


def gradients_of(model, *batches):
    model.zero_grad()
    sum(model(**inputs).logits.square().sum() for inputs in batches).backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("name", CONFIGS)
def test_generation(device, name, cache, calls):
    ids, mask = left_padded(device)
    ours, stock = (
        logits_of(model, ids, mask, cache_implementation=cache) for model in both(name, device)
    )
    assert_near(ours, stock, factor=10)
    assert all(call["k"][2] == 2 for call in calls)
    assert_no_full_mask(calls)
    assert any("k_lengths" in call for call in calls) == (cache == "static")


def test_a_static_cache_filled_in_pieces(device, calls):
    ids, mask = left_padded(device)
    results = []
    for model in both("gemma2", device):
        cache = transformers.StaticCache(config=model.config, max_cache_len=32)
        with torch.no_grad():
            pieces = [
                model(ids[:, a:b], attention_mask=mask[:, :b], past_key_values=cache).logits
                for a, b in itertools.pairwise([0, 2, 4, 9, 12])
            ]
        results.append(torch.cat(pieces, 1)[mask])
    assert_near(*results, factor=10)
    assert_no_full_mask(calls)


@pytest.mark.parametrize("rows", [[[8, 12]], [[8, 12], [3, 10, 7]]], ids=["one row", "two rows"])
@pytest.mark.parametrize("name", CONFIGS)
def test_packed_checkpointed_training_step(device, name, rows, calls):
    inputs, offsets = packed(device, rows)
    ours, stock = (model.train() for model in both(name, device))
    ours.gradient_checkpointing_enable()
    assert_near(gradients_of(ours, inputs), gradients_of(stock, inputs), factor=10)
    if name == "gpt-oss":  # which does not mask by position_ids in every version
        calls.clear()

    documents = inputs["input_ids"].flatten().split([n for row in rows for n in row])
    expected = gradients_of(stock, *({"input_ids": ids[None]} for ids in documents))
    assert_near(gradients_of(ours, inputs | offsets), expected, factor=10)
    assert_no_full_mask(calls)
    assert all(call["q_offsets"] == offsets["cu_seq_lens_q"].tolist() for call in calls)


@pytest.mark.parametrize("name", LOCAL_CONFIGS)
def test_local_layers(device, name, calls):
    ids, mask = left_padded(device)
    ours, stock = (
        model(ids, attention_mask=mask, use_cache=False).last_hidden_state[mask]
        for model in both(name, device, transformers.AutoModel)
    )
    assert_near(ours, stock, factor=10)
    assert_no_full_mask(calls)


@pytest.mark.parametrize(("name", "lengths"), [("llama", [12, 9]), ("gemma2", [12])])
def test_each_layer_compiled(device, name, lengths, calls):
    torch.compiler.reset()
    ours, stock = both(name, device)
    for layer in ours.model.layers:
        layer.compile(backend="aot_eager" if name == "llama" else "eager", fullgraph=True)
    for length in lengths:
        ids, mask = left_padded(device, length)
        with torch.no_grad():
            results = [
                model(ids, attention_mask=mask, use_cache=False).logits[mask]
                for model in (ours, stock)
            ]
        assert_near(*results, factor=10)
    assert_no_full_mask(calls)


def test_compiled_packed_training_step(device, calls):
    torch.compiler.reset()
    ours, stock = (model.train() for model in both("gemma2", device))
    ours.compile(backend="eager", fullgraph=True)
    inputs, offsets = packed(device, [[8, 12]])
    assert_near(gradients_of(ours, inputs | offsets), gradients_of(stock, inputs), factor=10)
    if torch.__version__ >= "2.16":  # earlier compilers cannot see what a mask function means
        assert_no_full_mask(calls)


def test_compiled_decoding_traces_once(device, calls):
    torch.compiler.reset()
    ours, stock = both("llama", device)
    counter = CompileCounter()
    compiled, plain = torch.compile(ours.forward, backend=counter, fullgraph=True), ours.forward
    ours.forward = functools.wraps(plain)(
        lambda **inputs: (compiled if inputs["input_ids"].shape[1] == 1 else plain)(**inputs)
    )
    ids, mask = left_padded(device)
    results = [
        logits_of(model, ids, mask, cache_implementation="static") for model in (ours, stock)
    ]
    assert_near(*results, factor=10)
    assert counter.frame_count == 1
    assert_no_full_mask(calls)


def test_generation_that_compiles_itself_into_cuda_graphs(gpu):
    torch.compiler.reset()
    ours, stock = both("gemma2", gpu)
    ids, mask = left_padded(gpu)
    actual = logits_of(ours, ids, mask, cache_implementation="static", disable_compile=False)
    assert_near(actual, logits_of(stock, ids, mask), factor=10)


def test_export():
    ours, stock = both("llama", "cpu")
    ids, mask = left_padded("cpu")
    inputs = {"input_ids": ids, "attention_mask": mask, "use_cache": False}
    exported = torch.export.export(ours, (), inputs).module()
    inputs["attention_mask"] = mask = mask.flip(0)
    assert_near(exported(**inputs).logits[mask], stock(**inputs).logits[mask], factor=10)


@pretrained
def test_gpt2_generates_from_a_left_padded_batch():
    name = "openai-community/gpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        name, padding_side="left", pad_token="<|endoftext|>"
    )
    batch = tokenizer(
        ["The river rose all night, and by morning", "Once"], padding=True, return_tensors="pt"
    )
    ours, stock = (
        transformers.AutoModelForCausalLM.from_pretrained(
            name, attn_implementation=implementation
        ).generate(**batch, max_new_tokens=12, do_sample=False)
        for implementation in ("rapt", "eager")
    )
    assert torch.equal(ours, stock)


@pretrained
@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-uncased", "google-t5/t5-small", "google/vit-base-patch16-224"]
)
def test_pretrained(name):
    if "vit" in name:
        inputs = {"pixel_values": torch.randn(1, 3, 224, 224)}
    else:
        inputs = dict(
            transformers.AutoTokenizer.from_pretrained(name)(
                ["Attention is a weighted mean of values.", "Yes."],
                padding=True,
                return_tensors="pt",
            )
        )
    if "t5" in name:
        inputs["decoder_input_ids"] = inputs["input_ids"][:, :3]
    with torch.no_grad():
        ours, stock = (
            transformers.AutoModel.from_pretrained(name, attn_implementation=implementation)(
                **inputs
            ).last_hidden_state
            for implementation in ("rapt", "eager")
        )
    assert_near(ours, stock, factor=10)
