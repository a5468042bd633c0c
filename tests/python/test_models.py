"""Whole models give their stock results, and rapt serves their attention."""

import os

import pytest
import torch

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


@pytest.fixture(autouse=True)
def calls(monkeypatch, request):
    """The fields of each call that reached the C library. A test must cause some."""
    if "device" in request.fixturenames:
        request.getfixturevalue("device")  # which may skip
    rapt.transformers.register()
    seen, attention = [], rapt._binding.attention
    monkeypatch.setattr(
        rapt._binding,
        "attention",
        lambda fields, *rest: (seen.append(fields), attention(fields, *rest)),
    )
    yield seen
    assert seen


def both(name, device):
    for implementation in ("rapt", "eager"):
        torch.manual_seed(0)
        yield (
            transformers.AutoModelForCausalLM.from_config(
                CONFIGS[name](), attn_implementation=implementation
            )
            .to(device)
            .eval()
        )


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("name", CONFIGS)
def test_generation(device, name, cache, calls):
    ids = torch.randint(3, 99, (2, 12), device=device)
    mask = torch.arange(12, device=device) >= torch.tensor([[0], [4]], device=device)
    ours, stock = (
        model.generate(
            ids,
            attention_mask=mask,
            max_new_tokens=4,
            do_sample=False,
            cache_implementation=cache,
            disable_compile=True,
            pad_token_id=0,
            return_dict_in_generate=True,
            output_logits=True,
        )
        for model in both(name, device)
    )
    assert_near(torch.stack(ours.logits), torch.stack(stock.logits), factor=10)
    assert all(fields["k"].shape[2] == 2 for fields in calls)
    assert cache or all(fields["mask"].shape[2] == 1 for fields in calls)


@pytest.mark.parametrize("name", CONFIGS)
def test_packed_checkpointed_training_step(device, name):
    ids = torch.randint(3, 99, (1, 20), device=device)
    positions = torch.tensor([[*range(8), *range(12)]], device=device)
    gradients = []
    for model in both(name, device):
        model.train().gradient_checkpointing_enable()
        model(ids, position_ids=positions, labels=ids, use_cache=False).loss.backward()
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    assert_near(*gradients, factor=10)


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


def test_a_mask_that_a_model_computes_with_is_whole(calls):
    mask = rapt.transformers._make_mask(
        batch_size=1,
        q_length=3,
        kv_length=4,
        q_offset=1,
        attention_mask=torch.tensor([[False, True, True, True]]),
    )
    assert mask.fields["mask"].shape == (1, 1, 1, 4)
    assert mask.int()[0, 0].tolist() == [[0, 1, 0, 0], [0, 1, 1, 0], [0, 1, 1, 1]]
    x = torch.ones(1, 1, 4, 8)
    rapt.transformers._attention(torch.nn.Identity(), x[:, :, 1:], x, x, mask[:, :, :, :])
    assert calls[0]["mask"].shape == (1, 1, 3, 4)
