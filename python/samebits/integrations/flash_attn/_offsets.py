"""The checks of the offsets, lengths and pages that `flash_attn_varlen_func` gets."""

from typing import Any

import torch
from torch import Tensor

from samebits.integrations._checks import CallError, is_capturing, require, require_pages


def require_indices(op: str, name: str, tensor: Any, count: int | None) -> None:
    """`count` is the length that it needs; `None` is any but 0."""
    if not isinstance(tensor, Tensor) or tensor.dtype not in (torch.int32, torch.int64):
        got = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise CallError(f"{op}: {name} needs to be an int32 or int64 tensor, got {got}")
    if tensor.ndim != 1 or (tensor.shape[0] == 0 if count is None else tensor.shape[0] != count):
        raise CallError(f"{op}: {name} needs shape [{'B + 1' if count is None else count}], got {list(tensor.shape)}")


def _host_offsets(op: str, name: str, offsets: Tensor, total: int | None) -> Tensor:
    offsets = offsets.cpu().long()
    rises = bool(offsets[0] >= 0) and bool((offsets.diff() >= 0).all())
    require(op, rises, f"{name} needs values of 0 or more that never decrease")
    require(
        op, total is None or int(offsets[-1]) <= total, f"{name} needs values up to {total}, got {int(offsets[-1])}"
    )
    return offsets


def _check_values(
    op: str,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    seqused_k: Tensor | None,
    table: Tensor | None,
    rows: int,
    pages: int,
    page_size: int,
    window: int | None,
) -> None:
    if is_capturing(cu_seqlens_q):
        return
    counts = _host_offsets(op, "cu_seqlens_q", cu_seqlens_q, rows).diff()
    holder, room = ("k", page_size) if table is None else ("block_table", page_size * table.shape[1])
    rooms = lens = torch.full_like(counts, room)
    if cu_seqlens_k is not None:
        offsets = _host_offsets(op, "cu_seqlens_k", cu_seqlens_k, room if table is None else None)
        lens = offsets.diff()
        rooms = lens if table is None else rooms  # past its own keys stand the next sequence's
    if seqused_k is not None:
        lens = seqused_k.cpu().long()
    if len(bad := ((lens < 0) | (lens > rooms)).nonzero()) > 0:
        b, name = int(bad[0]), "cu_seqlens_k" if seqused_k is None else "seqused_k"
        raise CallError(f"{op}: {holder} has room for 0 to {rooms[b]} keys of sequence {b}, got {lens[b]} from {name}")
    if table is not None:
        firsts = torch.zeros_like(lens) if window is None else lens - counts + 1 - min(window, room)
        require_pages(op, "block_table", table, pages, page_size, firsts, lens * (counts > 0))


@torch.library.custom_op("samebits_adapters::checked_offsets", mutates_args=())
def _checked_at_run_time(
    op: str,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    seqused_k: Tensor | None,
    table: Tensor | None,
    rows: int,
    pages: int,
    page_size: int,
    window: int | None,
) -> Tensor:
    """Opaque to torch.compile. The kernels read its result, so it is neither dropped nor moved after them."""
    _check_values(op, cu_seqlens_q, cu_seqlens_k, seqused_k, table, rows, pages, page_size, window)
    return cu_seqlens_q.clone()


_checked_at_run_time.register_fake(lambda op, cu_seqlens_q, *_: torch.empty_like(cu_seqlens_q))


def checked_offsets(
    op: str,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    seqused_k: Tensor | None,
    table: Tensor | None,
    q: Tensor,
    k: Tensor,
    window: int | None,
) -> Tensor:
    """`cu_seqlens_q`, once every row of the heads-first `q` and `k` that the call uses is known to exist.

    Reading the values waits for the device, so nothing is checked while a CUDA graph is being captured.
    """
    arguments = op, cu_seqlens_q, cu_seqlens_k, seqused_k, table, q.shape[2], k.shape[0], k.shape[2], window
    if torch.compiler.is_compiling():
        checked: Tensor = _checked_at_run_time(*arguments)
        return checked
    _check_values(*arguments)
    return cu_seqlens_q
