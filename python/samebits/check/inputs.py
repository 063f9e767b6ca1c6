"""Pseudo-random tensors that have the same bits on every machine, device and version of torch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

FLOAT8 = torch.float8_e4m3fn
INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Inputs:
    """Tensors of one device and dtype. They come from integer arithmetic and correctly rounded operations alone."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.on_gpu = device.type == "cuda"
        self._drawn = 0

    def rewind(self) -> None:
        self._drawn = 0

    def _words(self, shape: Sequence[int]) -> Tensor:
        """32 random bits in each element: a hash of its place in the stream."""
        state = torch.arange(self._drawn, self._drawn + math.prod(shape), device=self.device)
        self._drawn += len(state)
        for _ in range(3):
            state.bitwise_xor_(state >> 15).mul_(747796405).add_(2891336453).bitwise_and_(0xFFFFFFFF)
        return state.bitwise_xor_(state >> 16).view(tuple(shape))

    def integers(self, low: int, high: int, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        """From `low` to below `high`, which are at most 2**31 apart."""
        return ((self._words(shape) * (high - low) >> 32) + low).to(dtype)

    def fractions(self, *shape: int) -> Tensor:
        """float32, from 0 to below 1."""
        return self.integers(0, 1 << 24, *shape, dtype=torch.float32) / (1 << 24)

    def normal(self, *shape: int, std: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        """Bell-shaped enough: the sum of two uniform values."""
        words = self._words(shape)
        centred = ((words >> 16) + (words & 0xFFFF) - 0xFFFF).float()
        return (centred * (std * math.sqrt(6) / 0x10000)).to(dtype or self.dtype)

    def wild(self, *shape: int) -> Tensor:
        """Magnitudes far apart, and special values in the first row."""
        values = self.normal(*shape, std=2**-15, dtype=torch.float32) * (1 << self.integers(0, 24, *shape))
        first = values.to(self.dtype).view(-1)
        first[0], first[1] = -math.inf, -0.0
        # A NaN and a subnormal, as bits: what torch's casts make of them depends on the processor.
        first.view(INTEGER_OF_SIZE[self.dtype.itemsize])[2:4] = self.ints([-1, 1])
        return first.view(shape)

    def tame_and_wild(self) -> list[tuple[bool, Callable[..., Tensor]]]:
        return [(False, self.normal), (True, self.wild)]

    def ints(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def blank(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """For an output or a cache to write into. Its value is one that no result is likely to have."""
        return torch.full(shape, 77, device=self.device, dtype=dtype or self.dtype)

    def repeated(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Zeros of any size, in the memory of one short row."""
        row = shape[-1:] if shape[-1] <= 1024 else ()
        return torch.zeros(row, device=self.device, dtype=dtype or self.dtype).expand(shape)

    def block_table(self, batch: int, pages: int) -> Tensor:
        """`[batch, pages]`: every page of a pool, once, in no order."""
        return self._words([batch * pages]).argsort(stable=True).view(batch, pages).int()

    def positions(self, batch: int, rows: int, capacity: int) -> Tensor:
        """`[batch, rows]`: the last rows of sequences of uneven lengths. The first sequence fills the capacity."""
        lengths = self.integers(rows, capacity + 1, batch, 1)
        lengths[0] = capacity
        return lengths + torch.arange(-rows, 0, device=self.device)

    def frequencies(self, head_dim: int) -> Tensor:
        return 1 / (self.ints(range(1, head_dim // 2 + 1)) ** 2).float()
