"""transformers' continuous batching gives eager's tokens, from pages read in place."""

import pytest
import torch

import rapt
from plain import assert_near

transformers = pytest.importorskip("transformers")
from rapt.transformers import _continuous  # noqa: E402
from test_models import SMALL, pretrained  # noqa: E402

served = pytest.mark.skipif(
    not _continuous._is_served(), reason="rapt refuses this version's continuous batching"
)
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
LATENT |= {"head_dim": 8, "v_head_dim": 16, "num_key_value_heads": 4, "first_k_dense_replace": 4}
CONFIGS = {
    "llama": {},
    "mistral": {"sliding_window": 6},
    "gemma2": {"sliding_window": 6, "attn_logit_softcapping": 1.0, "tie_word_embeddings": False},
    "gpt_oss": {"sliding_window": 6, "num_local_experts": 2, "num_experts_per_tok": 2},
    "deepseek_v3": LATENT,
}
NEW_TOKENS, PAGE_SIZE = 8, 4
# The long ones are cut into chunks, beside the others' decoding. The last shares pages.
PROMPTS = [[5], list(range(3, 40)), [9, 8, 7], list(range(90, 70, -1)), [*range(3, 20), 50]]


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """For each paged call that reached the C library: the page size, and whether it is packed."""
    rapt.transformers.register()
    seen, attention = set(), rapt._binding.attention

    def record(fields, *rest):
        if fields.get("pages") is not None:
            seen.add((fields["k"].shape[1], fields.get("q_offsets") is not None))
        return attention(fields, *rest)

    monkeypatch.setattr(rapt._binding, "attention", record)
    return seen


def tiny(name, device):
    sizes = SMALL | {"num_hidden_layers": 4} | CONFIGS.get(name, {})
    config = transformers.AutoConfig.for_model(name, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="rapt")
    for layer in model.model.layers:
        if hasattr(layer.self_attn, "sinks"):
            torch.nn.init.normal_(layer.self_attn.sinks, mean=2)
    return model.to(device).eval()


def generate_batch(model, prompts, **settings):
    settings = {"use_cuda_graph": False, "max_batch_tokens": 16} | settings
    return model.generate_batch(
        prompts,
        transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(
            page_size=PAGE_SIZE, num_blocks=64, return_logprobs=True, **settings
        ),
    ).values()


def assert_eagers_tokens(model, prompts, **settings):
    """Each token is the one that eager would choose after those before it, and as likely."""
    results = generate_batch(model, prompts, **settings)
    assert model.config._attn_implementation == "rapt"
    model.set_attn_implementation("eager")
    for prompt, result in zip(prompts, results, strict=True):
        assert result.error is None and len(result.generated_tokens) == NEW_TOKENS
        ids = torch.tensor([prompt + result.generated_tokens[:-1]], device=model.device)
        with torch.no_grad():
            best = model(ids).logits[0, -NEW_TOKENS:].log_softmax(-1).max(-1)
        assert result.generated_tokens == best.indices.tolist()
        assert_near(torch.tensor(result.logprobs), best.values.cpu(), factor=10)


@served
@pytest.mark.parametrize(
    ("name", "paged"),
    [
        ("llama", {(PAGE_SIZE, True), (PAGE_SIZE, False)}),
        ("mistral", {(1, False)}),
        ("gemma2", {(PAGE_SIZE, True), (PAGE_SIZE, False), (1, False)}),
        ("gpt_oss", {(PAGE_SIZE, True), (PAGE_SIZE, False), (1, False)}),
        ("deepseek_v3", set()),
    ],
    ids=CONFIGS,
)
def test_tokens(device, name, paged, calls):
    assert_eagers_tokens(tiny(name, device), PROMPTS)
    assert calls == paged


@served
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_batches_padded_as_for_graphs(device, name, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    padded = {"decode_compile_config": transformers.CompileConfig(), "q_padding_interval_size": 8}
    assert_eagers_tokens(tiny(name, device), PROMPTS, **padded)


@served
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_cuda_graphs_by_default(gpu, name, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(replay(g)))
    assert_eagers_tokens(tiny(name, gpu), PROMPTS, use_cuda_graph=None)
    assert replays


@served
@pretrained
def test_pretrained(device, calls):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    texts = ["The river rose all night, and by morning the whole of the lower town", "Once"]
    prompts = transformers.AutoTokenizer.from_pretrained(name)(texts).input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, attn_implementation="rapt", dtype=torch.float32
    )
    assert_eagers_tokens(model.to(device), prompts, max_batch_tokens=8)
    assert calls == {(PAGE_SIZE, True), (PAGE_SIZE, False)}


@served
@pytest.mark.parametrize(
    ("name", "reason"), [("diffllama", "changes its keys or values"), ("doge", "attention_mask")]
)
def test_a_model_that_is_not_served_gets_an_error(name, reason):
    (result,) = generate_batch(tiny(name, "cpu"), PROMPTS[:1])
    assert reason in result.error


@served
def test_other_implementations_are_left_alone(calls):
    model = tiny("llama", "cpu")
    model.set_attn_implementation("sdpa")
    assert all(result.error is None for result in generate_batch(model, PROMPTS[:1]))
    assert not calls


def test_another_version_is_refused(monkeypatch):
    monkeypatch.setattr(_continuous, "_SERVED_VERSIONS", ("1.0",))
    with pytest.raises(NotImplementedError, match=r"continuous batching .* needs 1\.0"):
        tiny("llama", "cpu").generate_batch(PROMPTS)
