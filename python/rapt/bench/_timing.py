"""Times several contenders against each other.

A case's clock is one of:
    graph   replays of a CUDA graph, over input sets that together exceed the L2 cache
    warm    the same on one input set
    queued  the host's time for an eager call
    synced  the wall time of an eager call and, on a GPU, a wait for it
"""

import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from itertools import cycle, islice

import torch

Call = Callable[[], object]
Sampler = Callable[[], tuple[float, int]]  # returns seconds, and the calls made in them

_SAMPLE_SECONDS = {"graph": 1e-3, "warm": 1e-3, "queued": 2e-2, "synced": 2e-2}
_REST = 8  # times a sample's length, so that the GPU does not throttle on power


def _graph_sampler(calls: Sequence[Call]) -> Sampler:
    graph = torch.cuda.CUDAGraph()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.capture_begin()
    try:
        for call in calls:
            call()
    finally:
        graph.capture_end()

    def sample() -> tuple[float, int]:
        torch.cuda._sleep(100_000)  # keeps the GPU busy while the host launches the graph
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3, len(calls)

    return sample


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

    def repeated(count: int) -> Sampler:
        chosen = list(islice(cycle(calls), count))
        if clock in ("graph", "warm"):
            return _graph_sampler(chosen)
        return _eager_sampler(chosen, device == "cuda", clock == "synced")

    trial = repeated(len(calls))
    seconds = min(trial()[0] for _ in range(2))
    wanted = _SAMPLE_SECONDS[clock]
    repeats = min(math.ceil(wanted / seconds), 1000)
    return repeated(repeats * len(calls)) if repeats > 1 else trial


def median_seconds(samplers: dict[str, Sampler], clock: str, rounds: int) -> dict[str, float]:
    """Each round takes the contenders in a new order."""
    shuffle = random.Random(0).shuffle
    lengths = {name: sample()[0] for name, sample in samplers.items()}
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    order = list(samplers)
    for _ in range(rounds):
        shuffle(order)
        for name in order:
            if clock in ("graph", "warm"):
                time.sleep(min(_REST * lengths[name], 0.1))
            seconds, calls = samplers[name]()
            samples[name].append(seconds / calls)
    return {name: statistics.median(times) for name, times in samples.items()}
