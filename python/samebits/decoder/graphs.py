"""All that the decoder does differently on a GPU: graphs, padded row counts, and reading results late."""

import gc
from collections.abc import Callable, Hashable
from functools import cache

import torch
from torch import Tensor


@cache
def _capture_stream(device: torch.device) -> "torch.cuda.Stream":
    """One for each GPU: torch's default stays on the first GPU, and memory is reused only within a stream."""
    return torch.cuda.Stream(device)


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

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}

    def run(self, key: Hashable, step: Callable[[], object]) -> None:
        if self._device.type != "cuda":
            step()
            return
        with torch.cuda.device(self._device):
            if key in self._graphs:
                self._graphs[key].replay()
                return
            step()  # a capture runs nothing; and cuBLAS, which the other linear modes use, cannot set itself up in one
            self._graphs[key] = self._capture(step)

    def _capture(self, step: Callable[[], object]) -> "torch.cuda.CUDAGraph":
        # Steps never overlap, so all graphs keep their intermediates in the first one's memory.
        pool = next((graph.pool() for graph in self._graphs.values()), None)
        collecting = gc.isenabled()
        gc.disable()  # freeing some other graph would break the capture
        try:
            # A capture makes tensors for torch's generator, which the user's own captures must be able to write.
            with torch.inference_mode(False):
                graph, stream = torch.cuda.CUDAGraph(), _capture_stream(self._device)
                capture = torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local")
                with capture, torch.inference_mode():
                    step()
        finally:
            if collecting:
                gc.enable()
        return graph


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
