"""The stored forms of the candidate head's `up`. Files hold them, so their meaning is fixed.

Its int4 has a floating offset and lies row by row, unlike a `QuantizedWeight`'s.
"""

from typing import Literal

import torch
from torch import Tensor

from samebits.ops.quantize import nearest_steps

Quantization = Literal["int8", "int4"]

INT4_GROUP = 64
_STORED_DTYPES: dict[Quantization, torch.dtype] = {"int8": torch.int8, "int4": torch.uint8}
_ROWS_AT_ONCE = 4096  # bounds the float32 copies


def stored_dtype(op: str, quantize: Quantization | None, dtype: torch.dtype) -> torch.dtype:
    """The dtype of `up`, when the other tensors have `dtype`."""
    if quantize is not None and quantize not in _STORED_DTYPES:
        raise ValueError(f"{op}: quantize needs to be int8 or int4, got {quantize!r}")
    return dtype if quantize is None else _STORED_DTYPES[quantize]


def quantization_of(up: Tensor) -> Quantization | None:
    return next((name for name, dtype in _STORED_DTYPES.items() if dtype == up.dtype), None)


def _to_int8(rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scale = (rows.abs().amax(1, keepdim=True) / 127).to(dtype)
    return nearest_steps(rows, scale).clamp(-127, 127).to(torch.int8), scale[:, 0]


def _to_int4(rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    rank = rows.shape[1]
    # Repeating the last column fills a short group without widening its range.
    groups = torch.cat([rows, rows[:, -1:].expand(-1, -rank % INT4_GROUP)], 1).unflatten(1, (-1, INT4_GROUP))
    offset = groups.amin(-1, keepdim=True).to(dtype)
    scale = ((groups.amax(-1, keepdim=True) - offset.float()) / 15).to(dtype)
    codes = nearest_steps(groups - offset.float(), scale).clamp(0, 15).to(torch.uint8).flatten(1)[:, :rank]
    return codes[:, 0::2] | codes[:, 1::2] << 4, torch.cat([scale, offset], -1)


@torch.no_grad()
def quantize_up(up: Tensor, quantize: Quantization, *, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
    """Rounds `up [V, r]` to the `(up, up_scale)` that `candidate_head` reads.

    `"int8"` gives int8 `[V, r]`, and a scale for each row, `[V]`. `"int4"` gives uint8 `[V, r / 2]` with the even
    column in the low four bits, and a scale and an offset for each 64 columns, `[V, ceil(r / 64), 2]`.

    Args:
        dtype: of `up_scale`, which must be that of the hidden states. The default is `up`'s.
    """
    convert = _to_int8 if quantize == "int8" else _to_int4
    if quantize not in _STORED_DTYPES:
        raise ValueError(f"quantize_up: quantize needs to be int8 or int4, got {quantize!r}")
    if up.ndim != 2 or not up.is_floating_point() or up.numel() == 0 or up.shape[1] % 16 != 0:
        raise ValueError(
            f"quantize_up: up needs to be a floating [V, r] with r a multiple of 16, got {up.dtype} {list(up.shape)}"
        )
    codes, scales = zip(*(convert(rows.float(), dtype or up.dtype) for rows in up.split(_ROWS_AT_ONCE)), strict=True)
    return torch.cat(codes), torch.cat(scales)
