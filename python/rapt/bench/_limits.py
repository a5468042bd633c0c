"""What the hardware can do at best, measured beside the contenders."""

from collections.abc import Callable
from functools import cache, partial
from timeit import repeat
from typing import Any

import torch
from torch import Tensor

_READ_KERNEL = """
__global__ void read_all(const uint4 *vectors, int count, int *never_written) {
    unsigned folded = 0;
    #pragma unroll 8
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
        const uint4 vector = __ldcs(vectors + i);
        folded ^= vector.x ^ vector.y ^ vector.z ^ vector.w;
    }
    if (folded == 0x9e3779b9) *never_written = 1;
}"""


@cache
def _read_kernel() -> Any:
    return torch.cuda._compile_kernel(_READ_KERNEL, "read_all")


def plain_read(memory: Tensor) -> Callable[[], object]:
    """A call that reads the memory once, and does as little else as it can."""
    if not memory.is_cuda:
        return memory.view(torch.float32).sum
    sink = memory.new_zeros(1, dtype=torch.int32)
    return lambda: _read_kernel()((1024, 1, 1), (256, 1, 1), [memory, memory.nbytes // 16, sink])


PRODUCT_SIDE = 2048


@cache
def plain_product() -> Callable[[], object]:
    """A large float32 product on the CPU, which stands for the peak of its multiply-adds.

    It takes the faster of PyTorch's two libraries, as one may ignore a CPU's widest vectors.
    """
    a, b, out = torch.randn(3, PRODUCT_SIDE, PRODUCT_SIDE)
    products = [partial(torch.mm, a, b, out=out)]
    if torch.backends.mkldnn.is_available():
        products.append(partial(torch.nn.functional.linear, a.to_mkldnn(), b.to_mkldnn()))
    return min(products, key=lambda product: min(repeat(product, repeat=3, number=1)))
