"""The C library's backward pass takes no pages, so they are gathered for it and summed after it."""

import torch
from torch import Tensor


def places_of(pages: Tensor, pool: Tensor) -> Tensor:
    """The page numbers, with one past the pool's last for each that is out of range."""
    return pages.long().masked_fill((pages < 0) | (pages >= pool.shape[0]), pool.shape[0])


def gather(pool: Tensor, places: Tensor, token_major: bool) -> Tensor:
    """Each sequence's keys in order. A page that does not exist reads as zeros."""
    missing = (places == pool.shape[0])[..., None, None, None]
    if not pool.shape[0]:
        pool = pool.new_zeros(1, *pool.shape[1:])
    pages = pool[places.clamp(max=pool.shape[0] - 1)].masked_fill_(missing, 0)
    return pages.flatten(1, 2) if token_major else pages.transpose(1, 2).flatten(2, 3)


def sum_into_pool(gradient: Tensor, places: Tensor, shape: torch.Size, token_major: bool) -> Tensor:
    """The gradient of `gather`, for a pool of this shape."""
    axis, wide = 1 if token_major else 2, torch.promote_types(gradient.dtype, torch.float32)
    # Batched gradients can be reshaped, but not flattened or unflattened.
    pages = gradient.reshape(len(places), *shape[1:axis], places.shape[1], *shape[axis:])
    pages = pages.movedim(axis, 1).to(wide)
    sums: Tensor = pages.new_zeros(shape[0] + 1, *shape[1:])
    if sums.is_cuda:  # each device has one operator that sums in a fixed order
        sums.index_put_((places,), pages, accumulate=True)
    else:
        sums.index_add_(0, places.flatten(), pages.reshape(places.numel(), *shape[1:]))
    return sums[:-1]
