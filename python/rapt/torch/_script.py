"""The layer as one operator, which is all that TorchScript needs to compile of it."""

from types import SimpleNamespace
from typing import Any

from torch import Tensor

from .._operators import library
from ._layer import MultiheadAttention

_PARAMETERS = (
    "in_proj_weight",
    "q_proj_weight",
    "k_proj_weight",
    "v_proj_weight",
    "in_proj_bias",
    "bias_k",
    "bias_v",
)
_SETTINGS = ("num_heads", "embed_dim", "kdim", "vdim", "dropout", "add_zero_attn", "batch_first")


def _run_layer(parameters: list[Tensor | None], weight: Tensor, bias: Any, *arguments: Any) -> Any:
    layer = object.__new__(MultiheadAttention)  # the constructor would make parameters
    projection = SimpleNamespace(_parameters={}, weight=weight, bias=bias)
    vars(layer).update(
        zip((*_PARAMETERS, *_SETTINGS), (*parameters, *arguments), strict=False),
        _parameters={},
        _modules={"out_proj": projection},
        training=True,  # or the dropout that is given is 0
    )
    return [x for x in layer.forward(*arguments[len(_SETTINGS) :]) if x is not None]


library.define(
    "layer(Tensor?[] parameters, Tensor out_weight, Tensor? out_bias, int num_heads, int embed_dim,"
    " int kdim, int vdim, float dropout, bool add_zero_attn, bool batch_first, Tensor query,"
    " Tensor key, Tensor value, Tensor? key_padding_mask, bool need_weights, Tensor? attn_mask,"
    " bool average_attn_weights, bool is_causal) -> Tensor[]"
)
library.impl("layer", _run_layer, "CompositeImplicitAutograd")
