"""What the adapters refuse. The ops clamp a length or a page that is out of range; here it is an error."""

from typing import Any

import torch
from torch import Tensor


class CallError(RuntimeError, ValueError):
    """A bad argument. Code written for FlashAttention or FlashMLA expects a `RuntimeError`."""


def require(op: str, holds: bool, problem: str) -> None:
    if not holds:
        raise CallError(f"{op}: {problem}")


def require_vector(op: str, name: str, tensor: Tensor | None, count: int) -> None:
    if tensor is not None and tensor.shape != (count,):
        raise CallError(f"{op}: {name} needs shape [{count}], got {list(tensor.shape)}")


def require_length(op: str, length: int, added: int, capacity: int, holder: str) -> None:
    if length < 0:
        raise CallError(f"{op}: cache_seqlens needs values of 0 or more, got {length}")
    if length + added > capacity:
        more = f" and {added} more" if added else ""
        raise CallError(f"{op}: {holder} has room for {capacity} tokens a sequence, got cache_seqlens {length}{more}")


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def require_pages(op: str, name: str, table: Tensor, pages: int, page_size: int, firsts: Tensor, ends: Tensor) -> None:
    """Each sequence uses its slots from `firsts` to below `ends`, which are on the host."""
    table, page_starts = table.cpu(), torch.arange(table.shape[1], device="cpu") * page_size
    used = page_starts.maximum(firsts[:, None]) < (page_starts + page_size).minimum(ends[:, None])
    outside = table[used & ((table < 0) | (table >= pages))]
    if len(outside) > 0:
        raise CallError(f"{op}: {name} needs values from 0 to {pages - 1} where it is used, got {int(outside[0])}")


def _check_values(
    op: str,
    holder: str,
    lens: Tensor,
    added: int,
    pages: int,
    page_size: int,
    table: Tensor | None,
    leftpad: Tensor | None,
    reach: int | None,
) -> None:
    if len(lens) == 0 or is_capturing(lens):
        return
    lens = lens.cpu().long()
    capacity = page_size * (1 if table is None else table.shape[1])
    for length in lens.aminmax():
        require_length(op, int(length), added, capacity, holder)
    ends = lens + added
    firsts = torch.zeros_like(lens) if leftpad is None else leftpad.cpu()
    require(op, bool((firsts >= 0).all()), f"cache_leftpad needs values of 0 or more, got {int(firsts.min())}")
    if table is None:
        return
    if reach is not None:
        firsts = firsts.maximum(ends - min(reach, capacity))
    firsts = firsts.minimum(lens)  # new keys are written even where no row sees them
    require_pages(op, holder, table, pages, page_size, firsts, ends)


@torch.library.custom_op("samebits_adapters::checked_lengths", mutates_args=())
def _checked_at_run_time(
    op: str,
    holder: str,
    lens: Tensor,
    added: int,
    pages: int,
    page_size: int,
    table: Tensor | None,
    leftpad: Tensor | None,
    reach: int | None,
) -> Tensor:
    """Opaque to torch.compile. The kernels read its result, so it is neither dropped nor moved after them."""
    _check_values(op, holder, lens, added, pages, page_size, table, leftpad, reach)
    return lens.clone()


_checked_at_run_time.register_fake(lambda op, holder, lens, *_: torch.empty_like(lens))


class LastCheck:
    """The arguments that last passed, so that the layers of one step wait for the device only once."""

    def __init__(self) -> None:
        self._state: list[object] = []
        self._tensors: list[Tensor] = []  # kept, so that no other tensor gets their ids

    def check(self, *arguments: Any) -> None:
        """Torch counts the changes that it makes to a tensor, unless that was made in inference mode."""
        tensors = [each for each in arguments if isinstance(each, Tensor)]
        if any(tensor.is_inference() for tensor in tensors) or is_capturing(tensors[0]):
            _check_values(*arguments)
            return
        state = [(id(each), each._version) if isinstance(each, Tensor) else each for each in arguments]
        if state != self._state:
            _check_values(*arguments)
            self._state, self._tensors = state, tensors


def checked_lengths(
    op: str,
    holder: str,
    lens: Tensor,
    batch: int,
    pages: int,
    page_size: int,
    *,
    added: int = 0,
    table: Tensor | None = None,
    leftpad: Tensor | None = None,
    reach: int | None = None,
    last: LastCheck | None = None,
) -> Tensor:
    """`lens`, once every slot that the call uses is known to exist. Reading the values waits for the device.

    A stream cannot wait while a CUDA graph is being captured, so then only the shapes are checked.

    Args:
        holder: the argument that sets the capacity, for the messages.
        added: how many slots the call uses past each length.
        table: `[batch, max_pages]`, or `None` where each sequence has one page.
        reach: how far back from its last key a sequence is read. Pages before that may have been freed.
        last: spares the check if it has passed the same arguments.
    """
    require_vector(op, "cache_seqlens", lens, batch)
    require_vector(op, "cache_leftpad", leftpad, batch)
    arguments = op, holder, lens, added, pages, page_size, table, leftpad, reach
    if torch.compiler.is_compiling():
        checked: Tensor = _checked_at_run_time(*arguments)
        return checked
    (_check_values if last is None else last.check)(*arguments)
    return lens


def require_table(op: str, table: Tensor, batch: int) -> None:
    if table.ndim != 2 or table.shape[0] != batch:
        raise CallError(f"{op}: block_table needs shape [{batch}, max_pages], got {list(table.shape)}")
