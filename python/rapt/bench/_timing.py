"""Times several contenders against each other.

A case's clock is one of:
    graph      replays of a CUDA graph, over input sets that together exceed the L2 cache
    warm       the same on one input set
    shared     as graph, while another stream holds 8 multiprocessors
    sustained  as graph, without rest: a sample is the second half of a second of replays
    queued     the host's time for an eager call
    synced     the wall time of an eager call and, on a GPU, a wait for it
"""

import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from itertools import cycle, islice
from operator import truediv

import torch

from ._neighbour import multiprocessors_held

Call = Callable[[], object]
Sampler = Callable[[], tuple[float, int]]  # returns seconds, and the calls made in them

COLD_CLOCKS = ("graph", "shared", "sustained")
_EAGER_CLOCKS = ("queued", "synced")
_GRAPH_SECONDS, _EAGER_SECONDS, _SUSTAINED_SECONDS = 1e-3, 2e-2, 0.5  # of a sample
_REST = 8  # times a sample's length, so that the GPU does not throttle on power


def _graph_sampler(calls: Sequence[Call], clock: str) -> Sampler:
    graph = torch.cuda.CUDAGraph()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.capture_begin()
    try:
        for call in calls:
            call()
    finally:
        graph.capture_end()

    def sample(replays: int = 1) -> tuple[float, int]:
        torch.cuda._sleep(100_000)  # keeps the GPU busy while the host launches the graph
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3, replays * len(calls)

    def sample_shared() -> tuple[float, int]:
        with multiprocessors_held():
            return sample()

    def sample_sustained() -> tuple[float, int]:
        replays = math.ceil(_SUSTAINED_SECONDS / sample()[0])
        sample(replays)  # reaches the power limit
        return sample(replays)

    if clock == "shared":
        sample()  # the first replay uploads the graph, which may wait for other streams
        return sample_shared
    return sample_sustained if clock == "sustained" else sample


def _eager_sampler(calls: Sequence[Call], on_gpu: bool, synced: bool) -> Sampler:
    def sample() -> tuple[float, int]:
        start = time.perf_counter()
        for call in calls:
            call()
            if on_gpu and synced:
                torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        if on_gpu:
            torch.cuda.synchronize()
        return seconds, len(calls)

    return sample


def make_sampler(calls: Sequence[Call], device: str, clock: str) -> Sampler:
    """Repeats the calls, one for each input set, until a sample is long enough to time."""

    def repeated(count: int, clock: str) -> Sampler:
        chosen = list(islice(cycle(calls), count))
        if clock in _EAGER_CLOCKS:
            return _eager_sampler(chosen, device == "cuda", clock == "synced")
        return _graph_sampler(chosen, clock)

    trial_clock = "graph" if clock == "sustained" else clock
    trial = repeated(len(calls), trial_clock)
    seconds = min(trial()[0] for _ in range(2))
    wanted = _EAGER_SECONDS if clock in _EAGER_CLOCKS else _GRAPH_SECONDS
    repeats = min(math.ceil(wanted / seconds), 1000)
    return trial if repeats == 1 and clock == trial_clock else repeated(repeats * len(calls), clock)


def median_seconds(samplers: dict[str, Sampler], clock: str, rounds: int) -> dict[str, float]:
    """Each round takes the contenders in a new order.

    A GPU may lower its clock by 7% half way, and plain medians could then come from either side.
    So each sample is taken relative to its round.
    """
    shuffle = random.Random(0).shuffle
    lengths = {name: sample()[0] for name, sample in samplers.items() if clock != "sustained"}
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    order = list(samplers)
    for _ in range(rounds):
        shuffle(order)
        for name in order:
            if clock in ("graph", "warm", "shared"):
                time.sleep(min(_REST * lengths[name], 0.1))
            seconds, calls = samplers[name]()
            samples[name].append(seconds / calls)
    paces = [statistics.geometric_mean(times) for times in zip(*samples.values(), strict=True)]
    return {
        name: statistics.median(map(truediv, times, paces)) * statistics.median(paces)
        for name, times in samples.items()
    }
