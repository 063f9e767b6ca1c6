"""Where a decoder's weights live: all in memory of its own, or all in a transformers model that may change."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samebits.models.config import ModelConfig
from samebits.models.modules import require_configured_frequencies, require_plain_modules
from samebits.models.optimizers import install_step_hooks, stepped_parameters
from samebits.models.transformer import Transformer
from samebits.models.weights import copy_weights, share_weights
from samebits.ops.library import dtype_name
from samebits.ops.linear import LinearMode
from samebits.ops.quantized_weight import WeightFormat


def finish_queued_work(device: torch.device) -> None:
    """After this, any stream may use what the current one wrote. Not a device-wide wait, which breaks captures."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def stray_tensor(state: dict[str, Tensor], device: torch.device, dtype: torch.dtype) -> str | None:
    """The name of one that cannot be shared, being elsewhere or of another dtype."""
    return next((name for name, tensor in state.items() if tensor.dtype != dtype or tensor.device != device), None)


class OwnedModel:
    """A copy of every weight, with q, k and v joined into one matrix, and gate and up into another."""

    def __init__(
        self, config: ModelConfig, state: dict[str, Tensor], device: torch.device, dtype: torch.dtype, mode: LinearMode,
        quantize: WeightFormat | None = None,
    ) -> None:  # fmt: skip
        """Empties `state` as it goes, which frees each tensor that nobody else holds."""
        self._transformer = Transformer(config, copy_weights(config, state, device, dtype, quantize), mode)
        finish_queued_work(device)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        finish_queued_work(self.device)

    @property
    def device(self) -> torch.device:
        return self._transformer.weights.embedding.device

    @property
    def dtype(self) -> torch.dtype:
        return self._transformer.weights.embedding.dtype

    def current(self) -> Transformer:
        return self._transformer

    @contextmanager
    def in_use(self) -> Iterator[Transformer]:
        yield self._transformer


class _Reading(NamedTuple):
    """A model's tensors as one call found them. Holding them keeps their addresses from being used again."""

    layout: list[object]
    tensors: dict[str, Tensor]
    mirrors: list[tuple[Tensor, Tensor]]
    """A contiguous copy of each weight that is not, and that weight."""
    transformer: Transformer


class SharedModel:
    """A transformers model's own tensors. Each call looks at the model again, and so sees all that was done to it."""

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype, mode: LinearMode) -> None:
        self._model, self.device, self.dtype, self._mode = model, device, dtype, mode
        self._lock = threading.Lock()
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
    def in_use(self) -> Iterator[Transformer]:
        """Raises at the end if a weight was written meanwhile: cached keys and later rows would be two models'."""
        with stepped_parameters() as stepped:
            reading = self._refreshed()
            versions = {name: tensor._version for name, tensor in reading.tensors.items() if not tensor.is_inference()}
            yield reading.transformer
        written = [name for name, version in versions.items() if reading.tensors[name]._version != version]
        if stepped:
            written += [name for name, parameter in self._model.named_parameters() if id(parameter) in stepped]
        if written:
            raise RuntimeError(f"the model's {written[0]} was written during the call: update weights between calls")

    def _refreshed(self) -> _Reading:
        with self._lock:
            self._reading = self._read(self._reading)
            return self._reading

    def _read(self, last: _Reading | None) -> _Reading:
        model = self._model
        state = model.state_dict(keep_vars=True)
        if (name := stray_tensor(state, self.device, self.dtype)) is not None:
            raise ValueError(
                f"the model's {name} is now {dtype_name(state[name].dtype)} on {state[name].device}, but this Decoder "
                f"shares its weights as {dtype_name(self.dtype)} on {self.device}: move it back, or make a new Decoder"
            )
        inv_freq = model.model.rotary_emb.inv_freq
        layout: list[object] = [(name, t.data_ptr(), t.shape, t.stride()) for name, t in state.items()]
        layout.append((inv_freq.data_ptr(), inv_freq.is_inference() or inv_freq._version))
        layout.append(repr(vars(model.config)))  # transformers reads some settings, such as a window, at every call
        if last is not None and last.layout == layout:
            require_plain_modules(model, last.transformer.config)
            with torch.inference_mode():
                for mirror, weight in last.mirrors:
                    mirror.copy_(weight)
            return last

        config = ModelConfig.from_transformers(model.config)
        require_plain_modules(model, config)
        require_configured_frequencies(model, config)
        tensors = {name: tensor.detach() for name, tensor in state.items()}
        weights, mirrors = share_weights(config, dict(tensors), self.device)
        finish_queued_work(self.device)
        return _Reading(layout, tensors, mirrors, Transformer(config, weights, self._mode))
