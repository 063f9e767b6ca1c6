"""`QuantizedWeight`: a matrix of int4 or float8 codes with their scales, packed for `linear`."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from samebits.ops.packing import CHUNK, TILE, unpack_codes, unpack_records

WeightFormat = Literal["int4", "float8"]


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A matrix `[N, K]` in int4 or float8."""

    codes: Tensor
    scales: Tensor
    shape: tuple[int, int]
    dtype: torch.dtype

    def dequantize(self) -> Tensor:
        """The matrix `[N, K]` that it stands for."""
        is_int4, width, groups = self.codes.dtype == torch.uint8, self.codes.shape[1] * CHUNK, self.scales.shape[1]
        size = next(size for size in (32, 64, 128, width) if -(-width // size) == groups)

        def spread(records: Tensor) -> Tensor:
            return unpack_records(records).repeat_interleave(size, 1)[:, :width].float()

        codes = unpack_codes(self.codes.view(torch.uint8), is_int4)
        if is_int4:
            zeros = spread(self.scales[..., TILE:]) if self.scales.shape[2] > TILE else 8
            values = (codes.float() - zeros) * spread(self.scales[..., :TILE])
        else:
            records = self.scales if self.scales.shape[2] == TILE else self.scales[..., :1].expand(-1, -1, TILE)
            values = codes.view(torch.float8_e4m3fn).float() * spread(records)
        return values[: self.shape[0], : self.shape[1]].to(self.dtype).contiguous()
