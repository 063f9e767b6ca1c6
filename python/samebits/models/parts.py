"""Where an architecture gets a layer's parts: from a state dict's tensors, or from a patched model's own modules."""

from typing import Protocol

from samebits.models.blocks import Learned, Norm, Projection, Projections, Unquantized
from samebits.models.delta import GatedNorm
from samebits.models.latent import Expansion
from samebits.models.mixture import Experts, Router


class Parts(Protocol):
    """Each is asked for by the name of transformers' module."""

    def under(self, module: str) -> "Parts":
        """The same source, with names that start inside that module."""

    def has(self, module: str) -> bool: ...

    def learned(self, name: str) -> Learned: ...

    def norm(self, module: str, eps: float | None = None) -> Norm: ...

    def bare_norm(self, module: str, like: Norm) -> Norm:
        """One without a weight, as wide as that other."""

    def gated_norm(self, module: str) -> GatedNorm: ...

    def projection(self, module: str) -> Projection: ...

    def projections(self, *modules: str) -> Projections:
        """Several that take one input."""

    def unquantized(self, module: str) -> Unquantized: ...

    def expansion(self, module: str) -> Expansion: ...

    def router(self, module: str, choice_bias: str | None = None) -> Router: ...

    def experts(self, module: str, is_woven: bool = False) -> Experts:
        """Woven ones have biases too."""
