"""What one file of `architectures` has to say about a model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from samebits.models.blocks import Layer, LayerInputs
from samebits.models.config import ModelConfig
from samebits.models.parts import Parts

WITH_VISION = "model.language_model"
"""The trunk of a model that has a vision model too."""


@dataclass(frozen=True)
class Architecture:
    model_type: str
    model_class: str
    """Both are transformers' names."""
    read_config: Callable[[Any], ModelConfig]
    """From the configuration of the text model. It refuses every setting that the blocks would ignore."""
    layer: Callable[[Parts], Layer]
    """From one layer's parts. A tensor that it leaves is refused."""
    trunk: str = "model"
    """The module that holds `embed_tokens`, `layers`, `norm` and `rotary_emb`."""
    unused: tuple[str, ...] = ()
    """Modules that play no part in text."""
    wide: tuple[str, ...] = ()
    """How the names end of the tensors that run in float32, whatever the model's dtype."""
    layer_inputs: Callable[[Parts], LayerInputs | None] | None = None
    """From the trunk's parts."""
    placeholders: Callable[[Any], tuple[tuple[int, int], ...]] | None = None
    """From the configuration of the whole model."""
    own_code: str | None = None
    """What `auto_map` may name: the makers' code, which transformers has taken in."""

    @property
    def embedding(self) -> str:
        return f"{self.trunk}.embed_tokens.weight"

    @property
    def rotary(self) -> str:
        return f"{self.trunk}.rotary_emb"

    def is_used(self, name: str) -> bool:
        return not (self.unused and f"{name}.".startswith(tuple(f"{module}." for module in self.unused)))

    def own_name(self, name: str) -> str:
        """Of a tensor of the same text model inside one with vision."""
        return name.replace(f"{WITH_VISION}.", f"{self.trunk}.")

    def text_tensors(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in state.items() if self.is_used(name)}
