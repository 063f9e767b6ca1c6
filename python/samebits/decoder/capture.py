"""CUDA graphs through the driver, so that a capture disturbs nothing else in the process.

torch's `CUDAGraph` puts the default generator into capture mode, in which another thread's random numbers raise, and
`torch.cuda.graph` also waits for the whole device and empties the allocator's cache. Our steps need none of that.
"""

import ctypes
import gc
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

# From cuda.h.
_STREAM_NON_BLOCKING, _CAPTURE_MODE_RELAXED, _AUTO_FREE_ON_LAUNCH, _CAPTURE_INVALIDATED = 1, 2, 1, 901

_allocator: Any = torch._C
_one_capture = threading.Lock()
_idle_streams: defaultdict[torch.device, list[int]] = defaultdict(list)


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _check(status: int) -> None:
    if status != 0:
        name = ctypes.c_char_p()
        _driver().cuGetErrorName(status, ctypes.byref(name))
        raise RuntimeError(f"a CUDA graph failed: {name.value.decode() if name.value else status}")


def _when_freed(owner: object, release: Callable[..., object], *arguments: object) -> None:
    weakref.finalize(owner, release, *arguments).atexit = False


class Graph:
    """Captured launches. It holds the memory that they use."""

    def __init__(self, captured: ctypes.c_void_p, arena: "Arena") -> None:
        self._arena, self._handle = arena, ctypes.c_void_p()
        flags = ctypes.c_ulonglong(_AUTO_FREE_ON_LAUNCH)  # for torch's cudaMallocAsync backend
        _check(_driver().cuGraphInstantiateWithFlags(ctypes.byref(self._handle), captured, flags))
        _when_freed(self, _driver().cuGraphExecDestroy, self._handle)

    def replay(self) -> None:
        """On the current stream of the current device, which has to be the arena's."""
        _check(_driver().cuGraphLaunch(self._handle, ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)))


class Arena:
    """A pool of torch's allocator, for the intermediates of graphs that never run at the same time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool: object = None
        self._stream = ctypes.c_void_p()

    def capture(self, step: Callable[[], object]) -> Graph | None:
        """Runs nothing. `None` is a failure that a later try may not meet. The current device has to be ours."""
        with _one_capture, _no_collection():
            if self._pool is None:
                self._open()
            try:
                return self._record(step)
            except torch.OutOfMemoryError:
                pass
            # What the allocator would have done itself before it gave up, had it not been in a capture.
            torch.cuda.empty_cache()
            return None

    def _open(self) -> None:
        # Not one of torch's streams: it hands the same few to everyone, and their work would join the capture.
        # They are used again because cuBLAS, in the other linear modes, keeps a workspace for each one that it sees.
        idle = _idle_streams[self._device]
        if idle:
            self._stream = ctypes.c_void_p(idle.pop())
        else:
            _check(_driver().cuStreamCreate(ctypes.byref(self._stream), _STREAM_NON_BLOCKING))
        _when_freed(self, idle.append, self._stream.value)
        # Not a torch.cuda.MemPool, which aborts the process if it is freed during any thread's capture.
        self._pool = torch.cuda.graph_pool_handle()
        _allocator._cuda_beginAllocateCurrentThreadToPool(self._device.index, self._pool)
        _allocator._cuda_endAllocateToPool(self._device.index, self._pool)
        _when_freed(self, _allocator._cuda_releasePool, self._device.index, self._pool)

    def _record(self, step: Callable[[], object]) -> Graph | None:
        driver, captured, failure = _driver(), ctypes.c_void_p(), None
        stream = torch.cuda.ExternalStream(self._stream.value, self._device)
        try:
            with torch.cuda.stream(stream), self._allocating():
                try:
                    _check(driver.cuStreamBeginCapture_v2(self._stream, _CAPTURE_MODE_RELAXED))
                    step()
                except RuntimeError as error:
                    failure = error
                finally:
                    status = driver.cuStreamEndCapture(self._stream, ctypes.byref(captured))
            if status == _CAPTURE_INVALIDATED:  # another thread asked to wait for the whole device
                return None
            if failure is not None:
                raise failure
            _check(status)
            return Graph(captured, self)
        finally:
            failure = None  # its traceback holds this frame, and the step's tensors
            if captured:
                driver.cuGraphDestroy(captured)

    @contextmanager
    def _allocating(self) -> Iterator[None]:
        _allocator._cuda_beginAllocateCurrentThreadToPool(self._device.index, self._pool)
        try:
            yield
        finally:
            _allocator._cuda_endAllocateToPool(self._device.index, self._pool)
            _allocator._cuda_releasePool(self._device.index, self._pool)


@contextmanager
def _no_collection() -> Iterator[None]:
    """Someone else's garbage may have a destructor that a capture does not allow."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()
