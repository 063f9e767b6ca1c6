"""Between plain codes and scales, and the packed tensors that the kernels read. docs/quantized.md has the layout."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

FLOAT8 = torch.float8_e4m3fn
MXFP4 = torch.int8
"""The dtype that marks nibbles as e2m1 numbers. int4's are uint8."""
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
"""What such a nibble's low three bits stand for. The fourth is its sign."""
MXFP4_GROUP = 32
TILE = CHUNK = 64
"""The outputs and the inputs that are stored together."""
GROUP_SIZES = (32, 64, 128)
MIDDLE_CODE = 8
"""int4's zero point, where none is stored."""
BLOCK = 128
"""The side of a square of float8 codes that share a scale."""

_SHARED_RECORD = 4  # floats, which make the 16 bytes that a kernel copies at least
_VALUES_AT_ONCE = 1 << 20


class Unpacked(NamedTuple):
    """Rows of a quantised matrix, with one code in each element."""

    codes: Tensor  # [n, K], uint8, MXFP4 or float8
    scales: Tensor  # [n, groups]
    zero_points: Tensor | None  # [n, groups], in the dtype of the scales
    group_size: int

    def values(self, dtype: torch.dtype) -> Tensor:
        """In int4 the float32 product is exact, so that the cast is the only rounding."""
        values, width = self.codes.float(), self.codes.shape[1]
        if self.codes.dtype == MXFP4:
            values = values.new_tensor([*E2M1, *(-number for number in E2M1)])[self.codes.int()]
        elif self.codes.dtype != FLOAT8:
            values -= MIDDLE_CODE if self.zero_points is None else spread(self.zero_points, self.group_size, width)
        return values.mul_(spread(self.scales, self.group_size, width)).to(dtype)


def count_of(size: int, step: int) -> int:
    """How many steps cover a size."""
    return -(-size // step)


def spread(of_groups: Tensor, group_size: int, width: int) -> Tensor:
    """From a value for each group, `[n, groups]`, to one for each input, `[n, width]`."""
    return of_groups[:, :, None].expand(-1, -1, group_size).flatten(1)[:, :width]


def bands(outputs: int, inputs: int) -> Iterator[slice]:
    """Ranges of rows that cut no block, and keep temporary tensors small. An empty matrix has one."""
    step = BLOCK * max(_VALUES_AT_ONCE // (BLOCK * max(inputs, 1)), 1)
    return (slice(first, min(first + step, outputs)) for first in range(0, max(outputs, 1), step))


def tiles_of(rows: slice) -> slice:
    return slice(rows.start // TILE, count_of(rows.stop, TILE))


def _in_stored_order(codes: Tensor, is_int4: bool) -> Tensor:
    # The axes are tile, fragment, lower (output g + 8), g; chunk, half, word, t, odd (a pair's second).
    axes = codes.view(len(codes) // TILE, 4, 2, 8, codes.shape[1] // CHUNK, 2, 4, 4, 2)
    if is_int4:
        return axes.permute(0, 4, 1, 3, 7, 6, 8, 5, 2)  # tile, chunk, fragment, g, t, word; nibble: odd, half, lower
    return axes.permute(0, 4, 1, 5, 3, 7, 6, 2, 8)  # tile, chunk, fragment, half, g, t, word; byte: lower, odd


def _in_record_order(values: Tensor) -> Tensor:
    """A word holds a thread's two 16-bit values, or a record's halves its two floats."""
    axes = values.view(len(values) // TILE, 4, 2, 8, values.shape[1])  # tile, fragment, lower, g, group
    return axes.permute((0, 4, 1, 3, 2) if values.element_size() == 2 else (0, 4, 2, 1, 3))


def pack(rows: Unpacked, tiles_share_scales: bool) -> tuple[Tensor, Tensor]:
    """The packed codes and scales, filled up to whole tiles and chunks with codes that stand for zero."""
    (count, width), is_int4 = rows.codes.shape, rows.codes.dtype != FLOAT8
    height, stored_width = count + -count % TILE, width + -width % CHUNK
    groups = count_of(stored_width, rows.group_size)

    def padded(of_groups: Tensor) -> Tensor:
        return pad(of_groups[:, :groups], (0, max(groups - of_groups.shape[1], 0), 0, height - count)).contiguous()

    codes = rows.codes.new_full((height, stored_width), MIDDLE_CODE if is_int4 else 0, dtype=torch.uint8)
    if rows.zero_points is not None:
        codes.copy_(spread(padded(rows.zero_points).byte(), rows.group_size, stored_width))
    codes[:count, :width] = rows.codes.view(torch.uint8)
    ordered = _in_stored_order(codes, is_int4)
    packed = (ordered[..., 0] | ordered[..., 1] << 4 if is_int4 else ordered).flatten(2).contiguous()

    if tiles_share_scales:
        scales = padded(rows.scales)[::TILE, :, None].repeat(1, 1, _SHARED_RECORD)
    else:
        parts = [part for part in (rows.scales, rows.zero_points) if part is not None]
        scales = torch.cat([_in_record_order(padded(part)).flatten(2) for part in parts], 2)
    return packed.view(rows.codes.dtype), scales


def unpack(codes: Tensor, scales: Tensor) -> Unpacked:
    """With the padding. As in the kernels, the size of a group follows from their number."""
    is_int4, height, width, groups = codes.dtype != FLOAT8, len(codes) * TILE, codes.shape[1] * CHUNK, scales.shape[1]
    group_size = next((size for size in GROUP_SIZES if count_of(width, size) == groups), width)

    def by_output(records: Tensor) -> Tensor:
        values = records.new_empty((height, groups))
        _in_record_order(values).copy_(records.reshape(_in_record_order(values).shape))
        return values

    packed, plain = codes.view(torch.uint8), codes.new_empty((height, width), dtype=torch.uint8)
    ordered = _in_stored_order(plain, is_int4)
    ordered.copy_((torch.stack([packed & 15, packed >> 4], -1) if is_int4 else packed).reshape(ordered.shape))
    first = scales[..., :1].expand(-1, -1, TILE) if scales.shape[2] == _SHARED_RECORD else scales[..., :TILE]
    zero_points = by_output(scales[..., TILE:]) if scales.shape[2] > TILE else None
    return Unpacked(plain.view(codes.dtype), by_output(first), zero_points, group_size)


def dequantize(codes: Tensor, scales: Tensor, outputs: int, inputs: int, dtype: torch.dtype) -> Tensor:
    matrix = codes.new_empty((outputs, inputs), dtype=dtype)
    for rows in bands(outputs, inputs):
        values = unpack(codes[tiles_of(rows)], scales[tiles_of(rows)]).values(dtype)
        matrix[rows] = values[: rows.stop - rows.start, :inputs]
    return matrix
