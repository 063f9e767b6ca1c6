"""The same values in other places: caches that are larger, paged or padded, and views with gaps."""

import random

import torch
from torch import Tensor

from samebits.check.case import BATCH, SLOTS, Case


def shuffled(count: int) -> list[int]:
    """An order in which, for two or more, no entry keeps its place."""
    cycle = random.Random(0).sample(range(count), count)
    successors = dict(zip(cycle, cycle[1:] + cycle[:1], strict=True))
    return [successors[entry] for entry in range(count)]


def with_spare_slots(case: Case, before: int, after: int) -> Case:
    """The spare slots hold stale tokens."""
    capacity = case.size(SLOTS)
    slots = torch.arange(-before, capacity + after, device=case.device) % capacity
    return case.changed(lambda tensor, labels: tensor.index_select(-2, slots) if SLOTS in labels else tensor)


def paged(case: Case, page_size: int, shuffle: bool) -> tuple[Case, Tensor]:
    """The case with its caches cut into pages, and its block table."""
    case = with_spare_slots(case, 0, -case.size(SLOTS) % page_size)
    batch = case.size(BATCH)
    pages = batch * case.size(SLOTS) // page_size
    places = torch.randperm(pages, generator=torch.Generator("cpu").manual_seed(0), device="cpu")
    places = (places if shuffle else places.sort().values).to(case.device)

    def pool(tensor: Tensor, labels: str) -> Tensor:
        if SLOTS not in labels:
            return tensor
        cut = torch.unflatten(tensor, -2, (-1, page_size))
        return cut.movedim(-3, 1).flatten(0, 1).index_select(0, places.argsort())

    return case.changed(pool), places.view(batch, -1).int()


def locate(positions: Tensor, page_size: int, block_table: Tensor | None) -> tuple[Tensor, Tensor]:
    """The page and the offset of each of `positions [B, m]`."""
    if block_table is None:
        return torch.arange(len(positions), device=positions.device)[:, None].expand_as(positions), positions
    return block_table.gather(1, positions // page_size).long(), positions % page_size


def tokens_at(cache: Tensor, positions: Tensor, block_table: Tensor | None) -> Tensor:
    """What a cache holds at `positions [B, n]`, as `[B, heads, n, D]`, or `[B, n, D]` if it has no heads."""
    return cache.movedim(-2, 1)[locate(positions, cache.shape[-2], block_table)].movedim(1, -2)


def with_gaps(tensor: Tensor) -> Tensor:
    """Rows that are still aligned, but lie apart."""
    *leading, width = tensor.shape
    return tensor.new_zeros((*leading, width + 16))[..., :width].copy_(tensor)


def transposed(tensor: Tensor) -> Tensor:
    """Stored with the axes before the last in reverse order."""
    order = [*reversed(range(tensor.ndim - 1)), tensor.ndim - 1]
    return tensor.permute(order).clone(memory_format=torch.contiguous_format).permute(order)


def misaligned(tensor: Tensor) -> Tensor:
    """The first row starts one element off, and the others at every other offset."""
    *leading, width = tensor.shape
    return tensor.new_zeros((*leading, width + 3))[..., 1 : width + 1].copy_(tensor)
