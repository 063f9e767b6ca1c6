"""Notices optimizer steps. A fused one writes its parameters without raising their `_version`."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

_lock = threading.RLock()
_watches: dict[object, set[int]] = {}
_under_way = weakref.WeakKeyDictionary[Optimizer, threading.Thread]()


def _written_by(optimizer: Optimizer) -> set[int]:
    return {id(p) for group in optimizer.param_groups for p in group["params"] if p.grad is not None}


def _note_step(begins: bool, optimizer: Optimizer, *_: object) -> None:
    with _lock:
        if begins:
            _under_way[optimizer] = threading.current_thread()
        else:
            _under_way.pop(optimizer, None)
        for written in _watches.values():
            written |= _written_by(optimizer)


@cache
def install_step_hooks() -> None:
    """They stay, since adding or removing a hook can break a step that another thread is taking."""
    hook = torch.compiler.disable(_note_step)
    register_optimizer_step_pre_hook(partial(hook, True))
    register_optimizer_step_post_hook(partial(hook, False))


@contextmanager
def stepped_parameters() -> Iterator[set[int]]:
    """Collects the `id` of each parameter of every step that overlaps the block."""
    key, written = object(), set[int]()
    with _lock:
        for optimizer, thread in _under_way.items():
            # A step of this thread is in its closure, or has raised. So has one of a thread that has ended.
            if thread is not threading.current_thread() and thread.is_alive():
                written |= _written_by(optimizer)
        _watches[key] = written
    try:
        yield written
    finally:
        with _lock:
            del _watches[key]
