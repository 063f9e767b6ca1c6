"""Where a decoder's weights live: all in memory of its own, or all in a transformers model that may change."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samebits.models.adapters import is_adapter, read_model, text_state
from samebits.models.architecture import Architecture
from samebits.models.architectures import read_architecture
from samebits.models.modules import (
    Expected,
    expected_modules,
    frequency_buffers,
    require_configured_frequencies,
    require_plain_modules,
)
from samebits.models.optimizers import install_step_hooks, stepped_parameters
from samebits.models.transformer import Transformer
from samebits.models.updates import write_weights
from samebits.models.weights import sharing
from samebits.ops.library import dtype_name
from samebits.ops.linear import LinearMode


def finish_queued_work(device: torch.device) -> None:
    """After this, any stream may use what the current one wrote. Not a device-wide wait, which breaks captures."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def stray_tensor(
    state: dict[str, Tensor], architecture: Architecture, device: torch.device, dtype: torch.dtype
) -> str | None:
    """The name of one that cannot be shared, being elsewhere or of another dtype. Adapters are rounded instead."""
    for name, tensor in state.items():
        if tensor.device != device or (
            tensor.dtype != dtype and not is_adapter(name) and not name.endswith(architecture.wide)
        ):
            return name
    return None


class Use(NamedTuple):
    model: Transformer
    require_unchanged: Callable[[], None]
    """Raises if a weight was written since the use began: cached keys and later rows would be two models'."""


class _Calls:
    """Keeps `load_weights` and the calls that read the weights apart."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: set[object] = set()

    def __reduce__(self) -> tuple[object, ...]:
        return _Calls, ()

    @contextmanager
    def reading(self) -> Iterator[None]:
        with self._lock:
            self._open.add(call := object())
        try:
            yield
        finally:
            self._open.remove(call)  # with no lock: the collector may close a stream at any time

    @contextmanager
    def writing(self) -> Iterator[None]:
        with self._lock:
            if self._open:
                raise RuntimeError("load_weights cannot run during a call: finish or close every stream first")
            yield


class OwnedModel:
    """A copy of every weight, with q, k and v joined into one matrix, and gate and up into another."""

    def __init__(self, transformer: Transformer) -> None:
        self._transformer, self._calls = transformer, _Calls()
        self.device, self.dtype = transformer.embedding.device, transformer.embedding.dtype
        finish_queued_work(self.device)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.device = self._transformer.embedding.device  # torch.load may have moved it
        finish_queued_work(self.device)

    def current(self) -> Transformer:
        return self._transformer

    @contextmanager
    def in_use(self) -> Iterator[Use]:
        with self._calls.reading():
            yield Use(self._transformer, lambda: None)

    def load(self, state_dict: Mapping[str, Tensor], strict: bool) -> None:
        with self._calls.writing():
            targets = self._transformer.named_weights()
            write_weights(self._transformer, targets, state_dict, strict)
            finish_queued_work(self.device)


class _Reading(NamedTuple):
    """A model's tensors as one call found them. Holding them keeps their addresses from being used again."""

    layout: list[object]
    tensors: dict[str, Tensor]
    mirrors: list[tuple[Tensor, Tensor]]
    """A copy of each weight that the kernels cannot read as it is, and that weight."""
    modules: dict[str, Expected]
    transformer: Transformer


class SharedModel:
    """A transformers model's own tensors. Each call looks at the model again, and so sees all that was done to it."""

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype, mode: LinearMode) -> None:
        self._model, self.device, self.dtype, self._mode = model, device, dtype, mode
        self._architecture, _ = read_architecture(model.config)
        self._lock, self._calls = threading.Lock(), _Calls()
        install_step_hooks()
        self._reading: _Reading | None = self._read(None)

    def __getstate__(self) -> dict[str, Any]:
        """A copy shares the weights of a copy of the model."""
        return {**vars(self), "_lock": None, "_reading": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())
        install_step_hooks()
        finish_queued_work(self.device)

    def current(self) -> Transformer:
        """The same object for as long as every weight stays at its address, so that captured graphs stay valid."""
        return self._refreshed().transformer

    @contextmanager
    def in_use(self) -> Iterator[Use]:
        with self._calls.reading(), stepped_parameters() as stepped:
            reading = self._refreshed()
            versions = {name: tensor._version for name, tensor in reading.tensors.items() if not tensor.is_inference()}

            def require_unchanged() -> None:
                written = [name for name, version in versions.items() if reading.tensors[name]._version != version]
                if stepped:
                    written += [name for name, weight in self._model.named_parameters() if id(weight) in stepped]
                if written:
                    raise RuntimeError(
                        f"the model's {written[0]} was written during the call: update weights between calls"
                    )

            yield Use(reading.transformer, require_unchanged)

    def load(self, state_dict: Mapping[str, Tensor], strict: bool) -> None:
        with self._calls.writing():
            reading = self._refreshed()
            targets = {name: reading.tensors[name] for name in reading.transformer.named_weights()}
            write_weights(reading.transformer, targets, state_dict, strict)
            finish_queued_work(self.device)

    def _refreshed(self) -> _Reading:
        with self._lock:
            self._reading = self._read(self._reading)
            return self._reading

    def _read(self, last: _Reading | None) -> _Reading:
        model, architecture = self._model, self._architecture
        state, scales = text_state(model, architecture)
        if (name := stray_tensor(state, architecture, self.device, self.dtype)) is not None:
            raise ValueError(
                f"the model's {name} is now {dtype_name(state[name].dtype)} on {state[name].device}, but this Decoder "
                f"shares its weights as {dtype_name(self.dtype)} on {self.device}: move it back, or make a new Decoder"
            )
        layout: list[object] = [(name, t.data_ptr(), t.shape, t.stride()) for name, t in state.items()]
        frequencies = frequency_buffers(model.get_submodule(architecture.rotary))
        layout += [scales, *((t.data_ptr(), t.is_inference() or t._version) for t in frequencies.values())]
        layout.append(repr(vars(model.config)))  # transformers reads some settings, such as a window, at every call
        if last is not None and last.layout == layout:
            require_plain_modules(model, architecture, last.modules)
            with torch.inference_mode():
                for mirror, weight in last.mirrors:
                    mirror.copy_(weight)
            return last

        _, config, tensors = read_model(model)
        modules = expected_modules(architecture, model.config)
        require_plain_modules(model, architecture, modules)
        require_configured_frequencies(model, architecture, config)
        mirrors: list[tuple[Tensor, Tensor]] = []
        transformer = Transformer.build(architecture, config, sharing(dict(tensors), self.dtype, mirrors), self._mode)
        finish_queued_work(self.device)
        return _Reading(layout, tensors, mirrors, modules, transformer)
