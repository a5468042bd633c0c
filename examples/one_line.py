"""Times three unedited models on a GPU, before and after `rapt.torch.activate()`."""

import statistics
import time
from contextlib import nullcontext

import torch
from torch import nn
from transformers import LlamaConfig, LlamaModel

import rapt


def llama():
    """Four layers of the shape of Llama 3 8B."""
    config = LlamaConfig(
        intermediate_size=14336,
        num_hidden_layers=4,
        num_key_value_heads=8,
        max_position_embeddings=8192,
    )
    return LlamaModel(config).bfloat16()


def padded_llama():
    """Four left-padded prompts of up to 4,096 tokens."""
    model, ids = llama(), torch.randint(1000, (4, 4096))
    mask = torch.arange(4096) >= torch.tensor([[0], [300], [1000], [2000]])
    return lambda: model(ids, attention_mask=mask, use_cache=False).last_hidden_state[:, -1]


def llama_training_step():
    """Forward and backward, on two sequences of 8,192 tokens."""
    model, ids = llama(), torch.randint(1000, (2, 8192))
    gradient = torch.randn(2, 8192, 4096).bfloat16()

    @torch.enable_grad()
    def step():
        model.zero_grad()
        model(ids, use_cache=False).last_hidden_state.backward(gradient)
        return model.layers[0].self_attn.k_proj.weight.grad

    return step


def masked_diffusion_block():
    """30 heads of 128 over 5,759 tokens, of which the last 64 are padding."""
    width = 3840
    to_qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)).bfloat16()
    to_out = nn.Linear(width, width).bfloat16()
    mlp = nn.Sequential(
        nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
    ).bfloat16()
    x, mask = (
        torch.randn(1, 5759, width).bfloat16(),
        (torch.arange(5759) < 5759 - 64).view(1, 1, 1, -1),
    )

    def block():
        q, k, v = to_qkv(x).unflatten(2, (3, 30, -1)).permute(2, 0, 3, 1, 4)
        y = x + to_out(
            nn.functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)
        )
        return y + mlp(y)

    return block


for make in (padded_llama, llama_training_step, masked_diffusion_block):
    with torch.device("cuda"):
        run = make()
    times, results = {False: [], True: []}, {}
    for active in (False, True) * 8:
        with torch.no_grad(), rapt.torch.activate() if active else nullcontext():
            run()
            torch.cuda.synchronize()
            start = time.perf_counter()
            results[active] = run().float()
            torch.cuda.synchronize()
            times[active].append(time.perf_counter() - start)
    before, after = (statistics.median(times[active]) * 1e3 for active in (False, True))
    gap = (results[True] - results[False]).norm() / results[False].norm()
    print(f"{make.__name__}: {before:.2f} ms before, {after:.2f} ms after; results {gap:.1e} apart")
print(torch.cuda.get_device_name(), rapt.torch.stats())
