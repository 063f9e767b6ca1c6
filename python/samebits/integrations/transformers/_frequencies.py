"""Rotary embedding for a model on the blocks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from samebits.integrations.transformers._positions import fixed_rope_length
from samebits.models.attention import rotated
from samebits.models.config import ModelConfig
from samebits.models.modules import changed_frequencies


def has_image_positions(rotary: nn.Module) -> bool:
    """Whether an image's tokens turn by other positions than their places in the text."""
    return hasattr(rotary, "mrope_section")


class Frequencies:
    """The configuration's rotary frequencies. They are no buffers, which `to` would round and `to_empty` would lose."""

    def __init__(self, rotary: nn.Module, config: ModelConfig) -> None:
        self.rotary, self.config, self.limit = rotary, config, fixed_rope_length(rotary)
        self.of_layers: list[Tensor] = []
        self._seen: list[tuple[Tensor, int]] | None = None

    def follow(self) -> bool:
        """Moves them to where the module's own are. False if someone has given it others."""
        buffers = [(each, 0 if each.is_inference() else each._version) for each in self.rotary.buffers()]
        if self._seen is not None and [(id(b), v) for b, v in buffers] == [(id(b), v) for b, v in self._seen]:
            return True
        device = buffers[0][0].device if buffers and not buffers[0][0].is_meta else "cpu"
        with torch.inference_mode(False):
            made = {
                each: torch.tensor(each.inv_freq, dtype=torch.float32, device=device)
                for each in set(self.config.rotaries)
            }
        self.of_layers = [made[each] for each in self.config.rotaries]
        holds = changed_frequencies(self.rotary, self.config) is None
        self._seen = buffers if holds else None
        return holds

    def turned(
        self, heads: Sequence[Tensor], positions: Tensor | None, angles: Any, attention: Any, number: int
    ) -> list[Tensor]:
        """Each `[B, n, heads, D]`. `angles` are the `cos` and `sin` that the model made."""
        if positions is None:  # the layer was called by itself
            return [self._by_angles(each, angles, number) for each in heads]
        like = heads[0]
        positions, inv_freq = positions[..., -like.shape[1] :].to(like.device), self.of_layers[number].to(like.device)
        ours = [rotated(each, positions, inv_freq, self.config, number) for each in heads]
        kind = attention.layer_type if hasattr(self.rotary, "layer_types") else None
        if (tokens := self._left_to_the_module(like, positions, angles, kind)) is None:
            return ours
        theirs = (self._by_angles(each, angles, number) for each in heads)
        return [one.where(tokens[..., None, None], other) for one, other in zip(theirs, ours, strict=True)]

    def _left_to_the_module(self, x: Tensor, positions: Tensor, angles: Any, kind: str | None) -> Any:
        """Which tokens take `angles`: those of a row past longrope's limit, and those that a hook or an image moves."""
        tokens = None if self.limit is None else positions.amax(1, keepdim=True) >= self.limit
        if self.rotary._forward_hooks or self.rotary._forward_pre_hooks or has_image_positions(self.rotary):
            axes = positions.expand(3, -1, -1) if has_image_positions(self.rotary) else positions
            plain = self.rotary.forward(x, axes, *(() if kind is None else (kind,)))
            changed = (torch.cat(angles, -1).to(x.dtype) != torch.cat(plain, -1)).any(-1)
            tokens = changed if tokens is None else tokens | changed
        return tokens

    def _by_angles(self, x: Tensor, angles: Any, number: int) -> Tensor:
        pairs = len(self.config.rotaries[number].inv_freq)
        axis = -1 if self.config.latent is not None and self.config.latent.interleaved else -2
        a, b = torch.unflatten(x[..., : 2 * pairs], -1, (pairs, 2) if axis == -1 else (2, pairs)).unbind(axis)
        cos, sin = (each[..., None, :] for each in angles)
        turned = a * cos[..., :pairs] - b * sin[..., :pairs], b * cos[..., -pairs:] + a * sin[..., -pairs:]
        return torch.cat([torch.stack(turned, axis).flatten(-2).to(x.dtype), x[..., 2 * pairs :]], -1)
