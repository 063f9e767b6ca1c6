"""Words for error messages, and a reader of the exceptions of torch and of the file formats' libraries."""

import errno
import os
from collections.abc import Collection

import torch

# torch's CPU allocator, its mapping of files, C++, and CUDA's libraries raise only a RuntimeError that says so.
_OUT_OF_MEMORY = ("can't allocate memory", os.strerror(errno.ENOMEM), "bad_alloc", "out of memory", "ALLOC_FAILED")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError | OSError) and any(words in str(error) for words in _OUT_OF_MEMORY)


def first_of(names: Collection[str]) -> str:
    """Names one, and counts the others."""
    return min(names) + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def one_line(error: BaseException) -> str:
    """The message's first line, and the next if the first only leads up to it."""
    lines = [line.strip() for line in str(error).split("\n") if line.strip()] or [type(error).__name__]
    return " ".join(lines[: 2 if lines[0].endswith(":") else 1])
