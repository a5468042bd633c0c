"""Checks and times the contenders on one case."""

import copy
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from .. import torch as rapt_torch
from ._append import TASKS, append_runs
from ._cases import Case
from ._contenders import WITHOUT_TREE, contenders_for
from ._flex import flex_runs
from ._inputs import (
    Inputs,
    count_cache_bytes,
    count_flops,
    exact_results,
    make_inputs,
    relative_error,
)
from ._libraries import Contender
from ._limits import PRODUCT_SIDE, plain_product, plain_read
from ._sparse import SparseCall
from ._tangent import TANGENT, tangent_runs
from ._timing import COLD_CLOCKS, Call, make_sampler, median_seconds


@dataclass
class Result:
    seconds: float | None = None
    error: float | None = None
    extra_bytes: int | None = None  # at the peak, beyond the inputs and the results
    same_bits_for_copies: bool | None = None
    refusal: str | None = None


@dataclass
class Measurement:
    group: str
    name: str
    flops: float = 0
    cache_bytes: int = 0  # where reading them is the work
    results: dict[str, Result] = field(default_factory=dict)


Runs = dict[str, list[Callable[[], list[Tensor]]]]  # by contender, one for each input set


def _run_attention(contender: Contender, case: Case, x: Inputs) -> list[Tensor]:
    out = contender(case, x)
    if x.gradient is None:
        return [out]
    tracked = [t for t in (x.q, x.k, x.v, x.mask) if t is not None and t.requires_grad]
    return [out.detach(), *torch.autograd.grad(out, tracked, x.gradient)[:3]]


def _run_layer(layer: torch.nn.Module, x: Tensor) -> list[Tensor]:
    return [layer(x, x, x, need_weights=False)[0]]


def _layer_runs(case: Case, device: str) -> tuple[Runs, list[Tensor]]:
    embedding = case.heads * case.width
    stock = torch.nn.MultiheadAttention(embedding, case.heads, batch_first=True).to(
        device, case.dtype
    )
    stock.in_proj_weight.data[:embedding] *= case.q_times
    x = torch.randn(case.batch, case.queries, embedding, dtype=case.dtype, device=device)
    stock.train(case.task == "layer")  # evaluation lets PyTorch take its fused path
    layers = {
        "rapt": rapt_torch.convert(copy.deepcopy(stock)),
        "torch": stock,
        "torch-again": stock,
    }
    exact = _run_layer(copy.deepcopy(stock).double(), x.double())[0][-1].detach()
    return {name: [partial(_run_layer, layer, x)] for name, layer in layers.items()}, [exact]


def _input_sets(case: Case, device: str) -> list[Inputs]:
    sets = [make_inputs(case, device)]
    if case.clock in COLD_CLOCKS:
        size = sum(x.nbytes for x in (sets[0].memory, sets[0].q, sets[0].mask) if x is not None)
        wanted = math.ceil(3 * torch.cuda.get_device_properties().L2_cache_size / size)
        sets += [make_inputs(case, device) for _ in range(min(wanted, 64) - 1)]
    return sets


def refusal_for(error: Exception) -> Result:
    return Result(refusal=str(error).strip().partition("\n")[0][:160] or type(error).__name__)


def _check(runs: list[Callable[[], list[Tensor]]], exact: list[Tensor], device: str) -> Result:
    with warnings.catch_warnings(action="ignore"):
        for run in runs:  # whatever a contender prepares for an input, it does before capture
            run()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    results = runs[0]()
    extra = (
        torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        if device == "cuda"
        else None
    )
    return Result(error=relative_error(results, exact), extra_bytes=extra)


def _has_same_bits_for_copies(contender: Contender, case: Case, x: Inputs) -> bool:
    copies = copy.copy(x)
    copies.q, copies.k, copies.v = (t.contiguous() for t in (x.q, x.k, x.v))
    return torch.equal(contender(case, x), contender(case, copies))


def measure(case: Case, device: str, variants: list[str]) -> Measurement:
    torch.manual_seed(0)
    measured = Measurement(case.group, case.name)
    limits: dict[str, list[Call]] = {}
    contenders: dict[str, Contender] = {}
    exact: list[Tensor] = []
    exact_of: dict[str, list[Tensor]] = {}  # for contenders that compute something else
    if case.task.startswith("layer"):
        runs, exact = _layer_runs(case, device)
    elif case.task in TASKS:
        runs, exact_of = append_runs(case, device)
    elif case.task == TANGENT:
        runs, exact_of = tangent_runs(case, _input_sets(case, device))
    elif case.group == "flex":
        runs, exact, measured.flops = flex_runs(case, _input_sets(case, device), device)
    elif case.group == "sparse":
        x, call = make_inputs(case, device), SparseCall(case, device)
        runs = {n: [partial(_run_attention, c, case, x)] for n, c in call.contenders().items()}
        exact, measured.flops = call.exact_results(x), call.flops
    else:
        sets = _input_sets(case, device)
        contenders = contenders_for(case, device, variants)
        runs = {
            n: [partial(_run_attention, c, case, x) for x in sets] for n, c in contenders.items()
        }
        exact, measured.flops = exact_results(case, sets[0]), count_flops(case, sets[0])
        if case.tree:
            exact_of[WITHOUT_TREE] = exact_results(case, replace(sets[0], tree=None))
        queries = max(case.chunks) if case.group == "serving" else case.queries
        if queries <= 16 and case.group != "random":
            measured.cache_bytes = count_cache_bytes(case)
            if case.page_size or measured.cache_bytes == sets[0].memory.nbytes:
                used = measured.cache_bytes // sets[0].memory.itemsize
                limits["plain-read"] = [plain_read(x.memory.flatten()[:used]) for x in sets]
        if device == "cpu":
            limits["plain-product"] = [plain_product()]

    samplers = {}
    with torch.set_grad_enabled(case.task in ("train", "layer")):
        for name, calls in runs.items():
            if case.peers is not None and name not in case.peers and not name.startswith("rapt"):
                continue
            try:
                result = measured.results[name] = _check(calls, exact_of.get(name, exact), device)
                samplers[name] = make_sampler(calls, device, case.clock)
            except Exception as error:  # peers refuse with exceptions of every kind
                measured.results[name] = refusal_for(error)
                continue
            if case.dropout:
                result.error = None
            if case.name.startswith("dit") and case.task == "forward":
                result.same_bits_for_copies = _has_same_bits_for_copies(
                    contenders[name], case, sets[0]
                )
        for name, limit in limits.items():
            limit[0]()
            samplers[name] = make_sampler(limit, device, case.clock)
        for name, seconds in median_seconds(samplers, case.clock, case.rounds).items():
            if (
                name == "plain-product"
            ):  # the time that the case's arithmetic would take at its rate
                seconds *= measured.flops / (2 * PRODUCT_SIDE**3)
            measured.results.setdefault(name, Result()).seconds = seconds
    return measured
