"""The real vLLM, with rapt as its attention, gives the results of transformers' eager attention."""

import os
import pickle
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
import transformers
import vllm
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.platforms.interface import DeviceCapability
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.attention.selector import AttentionSelectorConfig

import rapt
from rapt.vllm._layer import Batch

SMALL = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
NEW_TOKENS = 8
# The long ones are cut into chunks, beside the others' decoding. The last shares a page.
PROMPTS = [[5], list(range(3, 60)), [9, 8, 7], list(range(90, 70, -1)), [*range(3, 40), 70]]


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each call that reached the C library."""
    seen, attention = [], rapt._binding.attention

    def record(fields, *rest):
        seen.append({**fields, "q_offsets": fields["q_offsets"].clone()})
        return attention(fields, *rest)

    monkeypatch.setattr(rapt._binding, "attention", record)
    return seen


@contextmanager
def engine(model, **settings):
    load_general_plugins()
    # On the CPU, vLLM ignores the selection and takes whatever has this name.
    register_backend(AttentionBackendEnum.CPU_ATTN, AttentionBackendEnum.RAPT.get_path())
    # The one compiled function that it then needs binds memory to a NUMA node.
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    defaults = {
        "attention_backend": "RAPT",
        "dtype": "float32",
        "enforce_eager": True,
        "compilation_config": {"custom_ops": ["none"]},
        "block_size": 16,
        "max_model_len": 128,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 24,
        "kv_cache_memory_bytes": 2**26,
    }
    llm = vllm.LLM(str(model), **defaults | settings)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()
        AttentionBackendEnum.CPU_ATTN.clear_override()


def generate(model, prompts, prepare=lambda model: None, **settings):
    """Each prompt's new tokens, and all their log-probabilities."""
    greedy = vllm.SamplingParams(
        temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=0, detokenize=False
    )
    with engine(model, skip_tokenizer_init=True, **settings) as llm:
        llm.apply_model(prepare)
        results = llm.generate([{"prompt_token_ids": ids} for ids in prompts], greedy)
    outputs = [result.outputs[0] for result in results]
    chances = [
        step[t].logprob for o in outputs for t, step in zip(o.token_ids, o.logprobs, strict=True)
    ]
    return [list(output.token_ids) for output in outputs], torch.tensor(chances)


def log_probabilities(model, prompts, tokens, implementation="eager"):
    """transformers' for each new token's place, given the tokens before it."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        model, attn_implementation=implementation, dtype=torch.float32
    )
    with torch.no_grad():
        rows = (torch.tensor([old + new[:-1]]) for old, new in zip(prompts, tokens, strict=True))
        return torch.cat([model(ids).logits[0, -NEW_TOKENS:].log_softmax(-1) for ids in rows])


def assert_eagers_tokens(model, prompts, calls):
    tokens, chances = generate(model, prompts)
    best = log_probabilities(model, prompts, tokens).max(-1)
    assert tokens == best.indices.view(-1, NEW_TOKENS).tolist()
    torch.testing.assert_close(chances, best.values, rtol=0, atol=2e-4)
    queries = [call["q_offsets"].diff() for call in calls]
    assert any((counts == 1).any() and (counts > 1).any() for counts in queries), "no mixed step"


def save_tiny(name, folder, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SMALL | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter_name, parameter in model.named_parameters():
        if "sinks" in parameter_name:
            torch.nn.init.normal_(parameter, mean=2)
        if "dense_4h_to_h" in parameter_name:  # Bloom's GELU is exact in vLLM, but not in eager
            torch.nn.init.zeros_(parameter)
    model.save_pretrained(folder)


def test_the_plugin_only_adds_a_name():
    load_general_plugins()
    assert AttentionBackendEnum.RAPT.get_class().get_name() == "RAPT"
    assert not any(backend.is_overridden() for backend in AttentionBackendEnum)


def test_a_new_process_receives_the_selection():
    """The engine sends its configuration to processes that have not yet loaded any plugin."""
    load_general_plugins()
    selection = pickle.dumps(vllm.config.AttentionConfig(backend="rapt"))
    script = "import pickle, sys; assert pickle.load(sys.stdin.buffer).backend.name == 'RAPT'"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], input=selection, env=environment, check=True)


@pytest.mark.parametrize(
    ("change", "reasons"),
    [
        ({"kv_cache_dtype": "fp8", "has_sink": True, "has_sliding_window": True}, []),
        ({"use_per_head_quant_scales": True, "use_batch_invariant": True}, []),
        ({"kv_cache_dtype": "fp8_e5m2"}, ["kv_cache_dtype not supported"]),
        ({"use_mla": True}, ["MLA not supported"]),
        ({"use_dcp": True}, ["DCP not supported"]),
        ({"device_capability": DeviceCapability(7, 5)}, ["compute capability not supported"]),
    ],
)
def test_what_a_gpu_checks_before_it_selects(change, reasons):
    load_general_plugins()
    usual = AttentionSelectorConfig(128, torch.bfloat16, "auto", 16)._asdict()
    usual["device_capability"] = DeviceCapability(9, 0)
    backend = AttentionBackendEnum.RAPT.get_class()
    assert backend.validate_configuration(**usual | change) == reasons
    assert backend.get_builder_cls().get_cudagraph_support(None, None).name == "ALWAYS"


@pytest.mark.parametrize(
    "unserved",
    [
        {"causal": torch.ones(1)},
        {"mm_req_doc_ranges": {0: [(0, 1)]}},
        {"rswa_prefix_lens": torch.ones(1)},
    ],
    ids=lambda unserved: next(iter(unserved)),
)
def test_a_batch_keeps_the_engines_buffers_or_is_refused(unserved):
    load_general_plugins()
    builder = AttentionBackendEnum.RAPT.get_class().get_builder_cls()(None, [], None, "cpu")
    offsets, lengths, pages, slots = torch.zeros(4, 1, dtype=torch.int32)
    common = CommonAttentionMetadata(offsets, offsets.clone(), lengths, 1, 1, 1, 1, pages, slots)
    batch = builder.build_for_cudagraph_capture(common)
    assert batch.query_start_loc is offsets and batch.seq_lens is lengths
    assert batch.block_table is pages
    with pytest.raises(NotImplementedError, match=next(iter(unserved))):
        builder.build(0, common.replace(**unserved))


def test_batch_invariance_reaches_the_kernels(monkeypatch, calls):
    load_general_plugins()
    monkeypatch.setitem(vars(vllm.envs), "VLLM_BATCH_INVARIANT", True)
    layer = AttentionBackendEnum.RAPT.get_class().get_impl_cls()(1, 8, 1.0, attn_type="encoder")
    q, out = torch.ones(2, 3, 1, 8)
    layer.forward(None, q, q, q, None, Batch(3, torch.tensor([0, 3]), None, None), out)
    assert calls[0]["batch_invariant"]


def test_pretrained(calls):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    texts = ["Once", "The river rose all night, and by morning " * 4, "The capital of France is"]
    prompts = transformers.AutoTokenizer.from_pretrained(name)(texts).input_ids
    assert_eagers_tokens(name, prompts, calls)


@pytest.mark.parametrize(
    ("name", "changes", "keyword"),
    [
        ("gemma2", {"sliding_window": 6, "attn_logit_softcapping": 1.0}, "softcap"),
        ("granite_swa", {"sliding_window": 6, "attention_multiplier": 0.25}, "sinks"),
        ("bloom", {"num_key_value_heads": 4}, "alibi"),
    ],
)
def test_score_options(name, changes, keyword, tmp_path, calls):
    save_tiny(name, tmp_path, **changes)
    assert_eagers_tokens(tmp_path, PROMPTS, calls)
    assert any(keyword in call for call in calls)
    assert any("window_left" in call for call in calls) == ("sliding_window" in changes)


def test_an_fp8_cache_with_the_layers_scales(tmp_path, calls):
    """Under scales so small that many numbers saturate, ignoring them would show."""
    k_scale, v_scale = 0.003, 0.002

    def set_scales(model):
        for layer in model.modules():
            if hasattr(layer, "_k_scale"):
                layer._k_scale.fill_(k_scale)
                layer._v_scale.fill_(v_scale)

    def stored(x, scale):
        return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale

    def attend_to_stored(layer, q, k, v, *rest, **keywords):
        k, v = stored(k, k_scale), stored(v, v_scale)
        return transformers.AttentionInterface()["sdpa"](layer, q, k, v, *rest, **keywords)

    save_tiny("llama", tmp_path)
    tokens, chances = generate(tmp_path, PROMPTS, set_scales, dtype="float16", kv_cache_dtype="fp8")
    assert {call["k"].dtype for call in calls} == {torch.float8_e4m3fn}
    transformers.AttentionInterface.register("stored", attend_to_stored)
    chosen = torch.tensor(tokens).view(-1, 1)
    rounded, unrounded = (
        log_probabilities(tmp_path, PROMPTS, tokens, name).gather(1, chosen)[:, 0]
        for name in ("stored", "eager")
    )
    assert (chances - rounded).norm() < (chances - unrounded).norm() / 20


def test_an_encoder(calls):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = ["Attention is a weighted mean of values.", "Yes."]
    with engine(name, runner="pooling", max_num_batched_tokens=128) as llm:
        ours = torch.tensor([result.outputs.embedding for result in llm.embed(texts)])
    assert calls and all("k_offsets" in call for call in calls)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name, attn_implementation="eager")
    means = [model(**tokenizer(text, return_tensors="pt"))[0].mean(1) for text in texts]
    torch.testing.assert_close(ours, torch.nn.functional.normalize(torch.cat(means)))


def test_an_encoder_and_a_decoder(calls):
    name, start = "openai/whisper-tiny", [50258, 50259, 50359, 50363]
    sound = torch.sin(torch.arange(16000) ** 1.3 / 100).numpy()
    greedy = vllm.SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=0)
    prompt = {
        "encoder_prompt": {"prompt": "", "multi_modal_data": {"audio": (sound, 16000)}},
        "decoder_prompt": {"prompt_token_ids": start},
    }
    with engine(name, max_num_batched_tokens=2048, max_model_len=448) as llm:
        output = llm.generate(prompt, greedy)[0].outputs[0]
    assert any("pages" in call and "causal" not in call for call in calls)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(
        name, attn_implementation="eager"
    )
    logits = model(
        **extractor(sound, sampling_rate=16000, return_tensors="pt"),
        decoder_input_ids=torch.tensor([start + list(output.token_ids[:-1])]),
    ).logits
    best = logits[0, -NEW_TOKENS:].log_softmax(-1).max(-1)
    assert list(output.token_ids) == best.indices.tolist()
    assert output.cumulative_logprob == pytest.approx(best.values.sum().item(), abs=2e-3)
