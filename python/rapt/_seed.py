"""Dropout's seed, which the forward and the backward pass must share."""

import torch
from torch import Tensor
from torch._functorch import config
from torch._subclasses.functional_tensor import mb_unwrap_functional_tensor
from torch.fx import traceback
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.utils.checkpoint import CheckpointPolicy


def draw_seed(device: torch.device) -> Tensor:
    """A tensor, so that checkpoints and captured graphs treat it as PyTorch's own randomness."""
    # Inductor replaces the overload without a generator by draws that lose the marks below.
    return torch.randint(2**62, (1,), generator=None, device=device)


def _saves_inputs_alone(node: torch.fx.Node) -> bool:
    """Whether the memory budget is 0. A region's own overrides the global one."""
    regional = getattr(traceback, "_get_memory_budget_annotation", lambda _: None)(node)
    general = node.meta.get("memory_budget", config.activation_memory_budget)
    return bool((general if regional is None else regional) == 0)


def forbid_second_draw(seed: Tensor) -> None:
    """To save memory, torch.compile may run any operator again in the backward pass, even randint.

    The seed is saved instead. Where nothing can be, the other mark replays the generator's state.
    """
    mode = get_proxy_mode()
    if mode and (slot := get_proxy_slot(mb_unwrap_functional_tensor(seed), mode.tracer, None)):
        node, policy = slot.proxy.node, CheckpointPolicy
        if node.op != "placeholder":
            replays = _saves_inputs_alone(node)
            node.meta["recompute"] = policy.MUST_RECOMPUTE if replays else policy.MUST_SAVE
