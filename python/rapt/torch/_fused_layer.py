"""Stands in for the fused operator that PyTorch's layers use for inference.

The original never calls scaled_dot_product_attention. It cannot just be switched off, as nothing
else takes nested tensors.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention

from ._route import count_hand_back

_KEY_PADDING = 1  # the mask_type of (batch, keys); the others broadcast as they are


def route_fused_layer(
    original: Callable[..., Any],
    keyset: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    features: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    if query.is_nested:
        count_hand_back("a tensor is nested")
    if query.is_nested or need_weights:
        layer = features, heads, weight, bias, out_weight, out_bias
        settings = mask, need_weights, average_weights, mask_type
        return original(keyset, query, key, value, *layer, *settings)
    if query is key is value:
        projected = list(linear(query, weight, bias).chunk(3, -1))
    else:
        projected = list(map(linear, (query, key, value), weight.chunk(3), bias.chunk(3)))
    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in projected)
    if mask is not None:
        mask = ~mask if mask.dtype == torch.bool else mask.to(q.dtype)
        mask = mask[:, None, None] if mask_type == _KEY_PADDING else mask
    out = scaled_dot_product_attention(q, k, v, mask)
    return linear(out.transpose(1, 2).flatten(2), out_weight, out_bias), None
