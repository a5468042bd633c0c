"""Queries, keys and values that a pretrained language model computes on real text."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ._cases import Case
from ._real_work import FAST_PEERS

Layer = tuple[Tensor, Tensor, Tensor]  # q, k and v, as (heads, tokens, width)
_MOST_TOKENS = 2048
_ROWS_THAT_FILL_A_GPU = 2**18


class _Recorder(TorchFunctionMode):
    """Keeps the inputs of each call of PyTorch's attention, with its scale folded into q."""

    def __init__(self) -> None:
        super().__init__()
        self.layers: list[Layer] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.scaled_dot_product_attention:
            q, k, v = (x[0] for x in args[:3])
            if kwargs.get("scale") is not None:
                q = q * kwargs["scale"] * q.shape[-1] ** 0.5
            self.layers.append((q, k, v))
        return func(*args, **kwargs)


def _spreads(layer: Layer) -> Tensor:
    """For each K/V head, the standard deviation of the scores in a row, over the last rows."""
    q, k, _ = layer
    rows = q[:, -32:].reshape(len(k), -1, q.shape[-1])
    spreads: Tensor = (rows @ k.mT * q.shape[-1] ** -0.5).std(-1).mean(-1)
    return spreads


def _most_peaked_head_last(layer: Layer) -> Layer:
    """The last head is the one whose error is checked."""
    order = _spreads(layer).argsort()
    q, k, v = (x.unflatten(0, (len(order), -1))[order].flatten(0, 1).bfloat16() for x in layer)
    return q, k, v


def capture(model_name: str) -> dict[str, Layer]:
    """The least peaked layer, the median one and the two most peaked, by name."""
    transformers = import_module("transformers")
    model = transformers.AutoModel.from_pretrained(
        model_name, attn_implementation="sdpa", dtype=torch.float32
    )
    text = import_module("pydoc_data.topics").topics["specialnames"]  # prose that Python ships
    tokens = transformers.AutoTokenizer.from_pretrained(model_name)(
        " ".join(text.split()),
        truncation=True,
        max_length=min(model.config.max_position_embeddings, _MOST_TOKENS),
        return_tensors="pt",
    )
    recorder = _Recorder()
    with torch.no_grad(), recorder:
        model(tokens["input_ids"], use_cache=False)
    layers = recorder.layers
    if not layers:
        raise ValueError(f"{model_name} does not call PyTorch's attention")
    spreads = [float(_spreads(layer).mean()) for layer in layers]
    ranked = sorted(range(len(layers)), key=spreads.__getitem__)
    short_name = model_name.rpartition("/")[2]
    return {
        f"{short_name} layer {i}, spread {spreads[i]:.1f}": _most_peaked_head_last(layers[i])
        for i in (ranked[0], ranked[len(ranked) // 2], *ranked[-2:])
    }


def trained(layers: dict[str, Layer], device: str) -> Iterator[Case]:
    for name, layer in layers.items():
        (heads, tokens, width), kv_heads = layer[0].shape, len(layer[1])
        batch = math.ceil(_ROWS_THAT_FILL_A_GPU / (heads * tokens)) if device == "cuda" else 1
        case = Case("trained", name, batch, heads, kv_heads, tokens, tokens, width, layer[0].dtype)
        yield replace(case, causal=True, captured=layer, peers=FAST_PEERS)
