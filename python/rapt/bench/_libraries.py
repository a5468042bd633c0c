"""Other libraries' attention on a GPU, as contenders."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from ._cases import Case
from ._inputs import Inputs

Contender = Callable[[Case, Inputs], Tensor]


def _token_major(case: Case, x: Inputs, takes_steps: bool = False) -> list[Tensor]:
    if x.mask is not None or (case.lengths and not (takes_steps and case.chunks)):
        raise NotImplementedError("it is not timed with this mask or these lengths")
    return [t.transpose(1, 2) for t in (x.q, x.k, x.v)]


def _flash_attn_2(case: Case, x: Inputs) -> Tensor:
    library = import_module("flash_attn")
    out: Tensor = library.flash_attn_func(*_token_major(case, x), causal=case.causal)
    return out.transpose(1, 2)


def _step_keywords(case: Case, x: Inputs) -> dict[str, Any]:
    return {"cu_seqlens_q": x.offsets, "max_seqlen_q": max(case.chunks), "page_table": x.pages}


def _flash_attn_3(case: Case, x: Inputs) -> Tensor:
    library, (q, k, v) = import_module("flash_attn_interface"), _token_major(case, x, True)
    if case.chunks:
        out: Tensor = library.flash_attn_with_kvcache(
            q[0], k, v, cache_seqlens=x.lengths, causal=True, **_step_keywords(case, x)
        )[None]
    else:
        splits = 0 if case.queries <= 16 else 1  # 0 lets it choose
        out = library.flash_attn_func(q, k, v, causal=case.causal, num_splits=splits)
    return out.transpose(1, 2)


def _flash_attn_4(case: Case, x: Inputs) -> Tensor:
    library, (q, k, v) = import_module("flash_attn.cute"), _token_major(case, x, True)
    if case.chunks:
        out: Tensor = library.flash_attn_varlen_func(
            q[0], k, v, seqused_k=x.lengths, causal=True, **_step_keywords(case, x)
        )[0][None]
    else:
        out = library.flash_attn_func(q, k, v, causal=case.causal)[0]
    return out.transpose(1, 2)


def _xformers(case: Case, x: Inputs) -> Tensor:
    ops = import_module("xformers.ops")
    q, k, v = (t.unflatten(2, (case.kv_heads, -1)) for t in _token_major(case, x))
    k, v = (t.expand(-1, -1, -1, q.shape[3], -1) for t in (k, v))
    bias = ops.LowerTriangularMask() if case.causal else None
    out: Tensor = ops.memory_efficient_attention(q, k, v, bias)
    return out.flatten(2, 3).transpose(1, 2)


def _flashinfer_plan(flashinfer: Any, case: Case, x: Inputs) -> Any:
    integers = partial(torch.tensor, dtype=torch.int32, device=x.q.device)
    workspace = torch.zeros(2**28, dtype=torch.uint8, device=x.q.device)
    heads = (case.heads, case.kv_heads, case.width)
    settings = {"causal": case.causal, "q_data_type": case.dtype}
    if x.pages is None:
        wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace)
        sequences = integers(range(case.batch + 1))
        wrapper.plan(sequences * case.queries, sequences * case.keys, *heads, **settings)
        return wrapper
    used = [row[: -(-n // case.page_size)] for row, n in zip(x.pages, case.lengths, strict=True)]
    starts = integers([0, *map(len, used)]).cumsum(0, dtype=torch.int32)
    on_last_page = integers([(n - 1) % case.page_size + 1 for n in case.lengths])
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace)
    wrapper.plan(
        x.offsets, starts, torch.cat(used), on_last_page, *heads, case.page_size, **settings
    )
    return wrapper


def _flashinfer(case: Case, x: Inputs) -> Tensor:
    """Its planning is not timed, as an engine plans once for all layers."""
    if case.task != "forward":
        raise NotImplementedError("it has no backward pass")
    flashinfer, (q, k, v) = import_module("flashinfer"), _token_major(case, x, True)
    if case.batch > 1 or case.chunks:
        x.flashinfer_plan = x.flashinfer_plan or _flashinfer_plan(flashinfer, case, x)
        cache = [(k, v)] if case.chunks else [k.flatten(0, 1), v.flatten(0, 1)]
        out: Tensor = x.flashinfer_plan.run(q.flatten(0, 1), *cache)
    elif case.queries == 1:
        out = flashinfer.single_decode_with_kv_cache(q[0, 0], k[0], v[0])
    else:
        out = flashinfer.single_prefill_with_kv_cache(q[0], k[0], v[0], causal=case.causal)
    return out.view(q.shape).transpose(1, 2)


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ImportError:  # of the package that would hold it
        return False


def installed_libraries() -> dict[str, Contender]:
    libraries = (
        ("flash-attn", "flash_attn.flash_attn_interface", _flash_attn_2),
        ("flash-attn-3", "flash_attn_interface", _flash_attn_3),
        ("flash-attn-4", "flash_attn.cute", _flash_attn_4),
        ("xformers", "xformers", _xformers),
        ("flashinfer", "flashinfer", _flashinfer),
    )
    return {name: contender for name, module, contender in libraries if _is_installed(module)}
