"""Keeps the int4 copy that `draft="self"` runs."""

import threading

import torch

from samebits._errors import is_out_of_memory
from samebits.decoder.memory import free_bytes
from samebits.decoder.workspaces import Workspaces
from samebits.models.int4_copy import Int4Copy
from samebits.models.sources import finish_queued_work
from samebits.models.transformer import Transformer


class SelfDrafts:
    """The copy is made at its first use, and follows new weights at its next one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._copy: Int4Copy | None = None
        self.is_stale = False

    def __reduce__(self) -> tuple[object, ...]:
        return SelfDrafts, ()

    def release(self) -> None:
        self._copy = None

    def model_for(self, target: Transformer, workspaces: Workspaces) -> Transformer:
        with self._lock, torch.inference_mode():
            copy, stale, self.is_stale = self._copy, self.is_stale, False
            if copy is None or copy.original is not target:
                copy = self._copy = None
                workspaces.release()  # a cache may have taken the memory, and no graph has the new copy's addresses
                copy = self._copy = _copy_of(target)
            elif stale:
                copy.refresh()
            finish_queued_work(target.embedding.device)
            return copy.model


def _copy_of(target: Transformer) -> Int4Copy:
    needed, free = Int4Copy.bytes_for(target), free_bytes(target.embedding.device)
    try:
        if needed <= free:
            return Int4Copy(target)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
    raise torch.OutOfMemoryError(
        f'draft="self" needs {needed / 1e6:,.1f} MB for an int4 copy of the model, and more to make it, but '
        f'{free / 1e6:,.1f} MB are free: use draft="ngram", which needs none'
    )
