"""Between plain codes and scales, and the packed tensors that the kernels read. docs/quantized.md has the layout."""

import torch
from torch import Tensor

TILE = CHUNK = 64
"""The outputs and the inputs of a block."""


def _blocks(codes: Tensor) -> Tensor:
    """`[tile, fragment, lower, g, chunk, half, word, t, odd]`: `lower` picks output g + 8, and `odd` a pair's second."""
    return codes.view(len(codes) // TILE, 4, 2, 8, codes.shape[1] // CHUNK, 2, 4, 4, 2)


_INT4_ORDER = (0, 4, 1, 3, 7, 6, 8, 5, 2)  # tile, chunk, fragment, g, t, word; then the nibble: odd, half, lower
_FLOAT8_ORDER = (0, 4, 1, 5, 3, 7, 6, 2, 8)  # tile, chunk, fragment, half, g, t, word; then the byte: lower, odd


def pack_codes(codes: Tensor, is_int4: bool) -> Tensor:
    """From uint8 `[N, K]`, one code each and both sizes multiples of 64, to uint8 `[N / 64, K / 64, bytes]`."""
    ordered = _blocks(codes).permute(_INT4_ORDER if is_int4 else _FLOAT8_ORDER)
    return (ordered[..., 0] | ordered[..., 1] << 4 if is_int4 else ordered).flatten(2).contiguous()


def unpack_codes(packed: Tensor, is_int4: bool) -> Tensor:
    codes = packed.new_empty((len(packed) * TILE, packed.shape[1] * CHUNK))
    ordered = _blocks(codes).permute(_INT4_ORDER if is_int4 else _FLOAT8_ORDER)
    ordered.copy_((torch.stack([packed & 15, packed >> 4], -1) if is_int4 else packed).view(ordered.shape))
    return codes


def _record_order(values: Tensor) -> Tensor:
    """`[N, G]` as `[tile, group, ...]`. A word holds a thread's two 16-bit values, or a record's halves its two floats."""
    by_output = values.view(len(values) // TILE, 4, 2, 8, values.shape[1])
    return by_output.permute((0, 4, 1, 3, 2) if values.element_size() == 2 else (0, 4, 2, 1, 3))


def pack_records(values: Tensor) -> Tensor:
    """From a value for each output and group, `[N, G]` with N a multiple of 64, to `[N / 64, G, 64]`."""
    return _record_order(values.contiguous()).flatten(2).contiguous()


def unpack_records(records: Tensor) -> Tensor:
    values = records.new_empty((len(records) * TILE, records.shape[1]))
    _record_order(values).copy_(records.reshape(_record_order(values).shape))
    return values
