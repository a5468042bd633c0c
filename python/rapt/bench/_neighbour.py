"""Another stream's kernel that holds some multiprocessors, as NCCL's do during training."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

_HELD = 8
_MOST_MICROSECONDS = 500_000
_HOLD_KERNEL = """
__device__ unsigned long long nanoseconds() {
    unsigned long long now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

__global__ void hold(volatile int *released, int *timed_out, int most_microseconds) {
    const unsigned long long start = nanoseconds();
    while (!*released) {
        if (nanoseconds() - start > 1000ull * most_microseconds) {
            *timed_out = 1;
            return;
        }
        __nanosleep(2000);
    }
}"""


@cache
def _holder() -> tuple[Any, int, torch.cuda.Stream]:
    """A block that takes all the shared memory keeps every other off its multiprocessor."""
    kernel = torch.cuda._compile_kernel(_HOLD_KERNEL, "hold")
    properties: Any = torch.cuda.get_device_properties()
    shared_bytes = properties.shared_memory_per_block_optin
    kernel.set_shared_memory_config(shared_bytes)
    torch.cuda._sleep(1)  # a kernel's first launch loads it, which would wait for the holder
    return kernel, shared_bytes, torch.cuda.Stream(priority=-1)


@contextmanager
def multiprocessors_held() -> Iterator[None]:
    """Holds them until the current stream has done the block's work, or for half a second."""
    kernel, shared_bytes, stream = _holder()
    released, timed_out = torch.empty(2, 1, dtype=torch.int32, device="cuda").fill_(0)
    torch.cuda.synchronize()
    arguments = [released, timed_out, _MOST_MICROSECONDS]
    kernel((_HELD, 1, 1), (1, 1, 1), arguments, shared_mem=shared_bytes, stream=stream)
    try:
        yield
    finally:
        released.fill_(1)
        torch.cuda.synchronize()
    if timed_out.item():
        raise TimeoutError("the work outlasted the kernel that holds multiprocessors")
