"""Shrinks any of transformers' architectures, and makes up inputs for it."""

import inspect

import torch
import transformers

BATCH, LENGTH, PADDING, WIDTH = 2, 12, 4, 32

SIZES = {
    WIDTH: """hidden_size d_model n_embd dim embed_dim emb_dim hidden_dim embedding_size d_embed
        intermediate_size ffn_dim d_ff n_inner d_inner dff encoder_ffn_dim decoder_ffn_dim
        moe_intermediate_size shared_expert_intermediate_size ffn_hidden_size projection_dim
        word_embed_proj_dim out_hidden_size shared_intermediate_size expert_ffn_hidden_size
        intermediate_size_mlp dense_intermediate_size mlp_dim encoder_hidden_size
        decoder_hidden_size cross_attention_hidden_size vision_hidden_size text_hidden_size""",
    16: """head_dim d_kv kv_channels v_head_dim kv_lora_rank q_lora_rank o_lora_rank qk_head_dim
        swa_head_dim index_head_dim linear_key_head_dim linear_value_head_dim global_head_dim
        attention_head_dim hidden_size_per_layer_input mamba_d_state mamba_chunk_size
        mamba_d_head""",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    5: "sliding_window attention_chunk_size index_topk",
    6: "local_attention",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads",
    2: """num_attention_heads n_head n_heads num_heads encoder_attention_heads index_n_heads
        decoder_attention_heads num_key_value_heads num_kv_heads swa_num_attention_heads
        swa_num_key_value_heads num_experts_per_tok moe_topk moe_k o_groups encoder_layers
        decoder_layers num_decoder_layers num_encoder_layers depth linear_num_key_heads
        linear_num_value_heads encoder_num_attention_heads decoder_num_attention_heads
        encoder_num_key_value_heads decoder_num_key_value_heads num_experts_per_token
        attn_layer_period""",
    1: "n_group topk_group first_k_dense_replace attn_layer_offset",
    0: "num_kv_shared_layers",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}
NEEDED = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts")
DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")


def is_count(value):
    return type(value) is int and value > 0


def has_three_axes(config):
    is_flat = "rope_theta" in config.rope_parameters and "vision" not in config.model_type
    return is_flat and "mrope_section" in (
        *config.rope_parameters,
        *(getattr(config, "ignore_keys_at_rope_validation", None) or ()),
    )


def shrunk(config):
    """A config of the same class that is narrow, and keeps one layer of each kind."""
    values = {name: value for name, value in config.to_dict().items() if name != "model_type"}
    changes = {
        name: SIZE_OF[name]
        for name, value in values.items()
        if name in SIZE_OF and (is_count(value) or (value is None and name in NEEDED))
    }
    if "qk_rope_head_dim" in changes and values.get("head_dim") == values["qk_rope_head_dim"]:
        changes["head_dim"] = changes["qk_rope_head_dim"]
    if isinstance(values.get("num_heads"), (list, tuple)):  # stages, whose widths have to fit
        changes = {}
    for name in (name for name in DEPTHS if is_count(values.get(name))):
        kinds = values.get("layer_types") or values.get("layers_block_type") or []
        kept = sorted({0, min(1, values[name] - 1), *map(kinds.index, kinds)})
        changes[name] = len(kept)
        for other, value in values.items():
            if isinstance(value, list) and len(value) == values[name] > 4:
                changes[other] = [value[layer] for layer in kept]
    for name, value in values.items():
        part = getattr(config, name, None) if isinstance(value, dict) else None
        if isinstance(part, transformers.PretrainedConfig):
            changes[name] = {**shrunk(part).to_dict(), "model_type": part.model_type}
        elif name in ("vocab_size", "vocab_size_per_layer_input") and (value or 0) > 1000:
            changes[name] = 1000
        elif name in ("pad_token_id", "bos_token_id", "eos_token_id") and type(value) is int:
            changes[name] = min(value, 2)
        elif name == "attn_layer_indices":
            changes[name] = [1]
        elif name == "initializer_range":
            changes[name] = 0.2  # or every softmax is nearly flat
        elif name == "rope_parameters" and value and has_three_axes(config):
            changes[name] = {**value, "mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0}
        elif name == "image_size" and is_count(value) and is_count(values.get("patch_size")):
            changes[name] = min(value, 16 * values["patch_size"])
    return type(config)(**changes)


def inputs_for(model):
    """A batch whose second row is padded at its end."""
    config, taken = model.config, inspect.signature(model.forward).parameters
    inputs = {}
    if "input_ids" in taken:
        inputs["input_ids"] = torch.randint(3, 20, (BATCH, LENGTH))
        lengths = torch.tensor([[LENGTH], [LENGTH - PADDING]])
        inputs["attention_mask"] = (torch.arange(LENGTH) < lengths).long()
    if "decoder_input_ids" in taken:
        inputs["decoder_input_ids"] = torch.randint(3, 20, (BATCH, 7))
    is_needed = "input_ids" not in taken or "return_loss" in taken  # as CLIP has
    if "grid_thw" in taken:  # two images, as patches
        area = getattr(config, "temporal_patch_size", 1) * config.patch_size**2
        inputs[next(iter(taken))] = torch.randn(24, 3 * area)
        inputs["grid_thw"] = torch.tensor([[1, 4, 4], [1, 2, 4]])
    elif "past_values" in taken:
        inputs["past_values"] = torch.randn(BATCH, config.context_length, 1)
    elif "pixel_values" in taken and is_needed:
        vision = getattr(config, "vision_config", config)
        size = getattr(vision, "image_size", None) or 64
        size = (size, size) if isinstance(size, int) else size
        frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
        inputs["pixel_values"] = torch.randn(1, *frames, getattr(vision, "num_channels", 3), *size)
    elif "input_values" in taken and is_needed:
        inputs["input_values"] = torch.randn(BATCH, 4000)
        inputs["attention_mask"] = (torch.arange(4000) < torch.tensor([[4000], [2500]])).long()
    elif "input_features" in taken and is_needed and hasattr(config, "max_source_positions"):
        bins = getattr(config, "num_mel_bins", None)
        shape = (bins, 2 * config.max_source_positions) if bins else (40, 80)
        inputs["input_features"] = torch.randn(1, *shape)
        inputs["decoder_input_ids"] = torch.randint(3, 20, (1, 7))
    elif "input_features" in taken and is_needed:
        bins = getattr(getattr(config, "encoder_config", config), "num_mel_bins", 80)
        inputs["input_features"] = torch.randn(BATCH, 64, bins)
        inputs["attention_mask"] = (torch.arange(64) < torch.tensor([[64], [40]])).long()
    return inputs


def left_padded():
    mask = torch.arange(LENGTH) >= torch.tensor([[0], [PADDING]])
    return {"input_ids": torch.randint(3, 20, (BATCH, LENGTH)), "attention_mask": mask.long()}
