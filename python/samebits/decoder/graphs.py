"""All that the decoder does differently on a GPU: graphs, padded row counts, and reading results late."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from samebits.decoder.capture import Arena, Graph


def is_queued(device: torch.device) -> bool:
    """Whether the device works through a queue, so that the host must size a pass before it knows the rows."""
    return device.type == "cuda"


def padded_rows(device: torch.device, rows: int) -> int:
    """Few row counts mean few graphs, and padding changes no bits."""
    if not is_queued(device) or rows == 0:
        return rows
    return 1 << (rows - 1).bit_length() if rows <= 64 else -(-rows // 64) * 64


class Graphs:
    """Runs steps whose inputs and outputs stay at fixed addresses. On a GPU, a step's later runs are graph replays."""

    def __init__(self, device: torch.device, arena: Arena) -> None:
        self._device, self.arena = device, arena
        self._graphs: dict[Hashable, Graph | None] = {}

    def run(self, key: Hashable, step: Callable[[], object]) -> None:
        if self._device.type != "cuda":
            step()
            return
        with torch.cuda.device(self._device):
            if (graph := self._graphs.get(key)) is not None:
                graph.replay()
                return
            step()  # a capture runs nothing; and cuBLAS, which the other linear modes use, cannot set itself up in one
            self._graphs[key] = self.arena.capture(step)


class Download:
    """A tensor's values at this point of the queue. Work that is queued later does not delay them."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
        self._copy.copy_(tensor, non_blocking=True)
        self._copied = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait(self) -> Tensor:
        if self._copied is not None:
            self._copied.synchronize()
        return self._copy
