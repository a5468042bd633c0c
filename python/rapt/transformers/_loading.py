"""Refuses, as they load, the models whose attention rapt would not serve."""

import inspect
import re
import sys
from functools import cache, wraps
from typing import Any

import torch
from transformers import AttentionInterface, PreTrainedModel

NAME = "rapt"

# The arguments of the models that have loaded. transformers hands them down to every layer.
model_arguments: set[str] = set()

_ENTRIES = re.compile(r"forward|prepare_inputs_for_generation|get_\w+_features")
_UNSERVED = {"minimax_m3_vl_text": "it selects keys by block_indices"}


@cache
def _arguments(kind: type) -> set[str]:
    names = [name for name in dir(kind) if _ENTRIES.fullmatch(name)]
    methods = [method for name in names if inspect.isfunction(method := getattr(kind, name))]
    return {argument for method in methods for argument in inspect.signature(method).parameters}


def _neighbours(model: PreTrainedModel) -> list[Any]:
    """Everything in the files that define the model's class and its bases."""
    files = {base.__module__ for base in type(model).__mro__ if issubclass(base, PreTrainedModel)}
    files = (files - {PreTrainedModel.__module__}) & sys.modules.keys()
    return [
        value
        for file in files
        for value in vars(sys.modules[file]).values()
        if not isinstance(value, type) or value.__module__ == file
    ]


def _is_attention(value: Any) -> bool:
    is_layer = isinstance(value, type) and issubclass(value, torch.nn.Module)
    return is_layer and "Attention" in value.__name__


def _has_its_own_attention(model: PreTrainedModel) -> bool:
    neighbours = _neighbours(model)
    if any(type(x) is dict and _is_attention(x.get("eager")) and NAME not in x for x in neighbours):
        return True  # it looks its layers up in a table of the implementations that it knows
    if model.config.sub_configs and model._supports_sdpa:
        return False  # its parts are models, which are checked in their turn
    asks = any(isinstance(x, AttentionInterface) for x in neighbours)
    return not asks and any(map(_is_attention, neighbours))


def refuse_attention_weights(wanted: bool | None) -> None:
    if wanted:
        raise ValueError(
            f'output_attentions is True; expected False, as "{NAME}" never forms the weights.'
            ' Call set_attn_implementation("eager") to get them.'
        )


def _check_call(model: PreTrainedModel, _: Any, kwargs: dict[str, Any]) -> None:
    """Some models collect their layers' weights without telling the layers."""
    if model.config._attn_implementation == NAME:
        refuse_attention_weights(kwargs.get("output_attentions"))


def _check(model: PreTrainedModel) -> None:
    reason = _UNSERVED.get(model.config.model_type)
    if _has_its_own_attention(model):
        reason = "it has attention code of its own"
    if reason:
        raise ValueError(
            f'{type(model).__name__} does not support attn_implementation="{NAME}": {reason}.'
            ' Load it with "eager", or give a dict that names an implementation for each part.'
        )
    refuse_attention_weights(model.config.output_attentions)
    if _check_call not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_check_call, with_kwargs=True)


@cache
def check_models_as_they_load() -> None:
    """transformers checks its own implementations in this method, and has no hook for others."""
    choose = PreTrainedModel.get_correct_attn_implementation

    @wraps(choose)
    def choose_and_check(model: Any, *args: Any, **kwargs: Any) -> str:
        chosen = choose(model, *args, **kwargs)
        model_arguments.update(_arguments(model.__class__))  # only a part of it may use rapt
        if chosen == NAME:
            _check(model)
        return chosen

    PreTrainedModel.get_correct_attn_implementation = choose_and_check  # type: ignore[assignment]
