"""The numbers that a model's blocks need, and the parts of reading them that architectures share."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from samebits.models.rotary import Rotary, head_size, layer_config, read_rotary
from samebits.ops.experts import Activation, Scoring

SILU = ("silu", "swish")
GELU = ("gelu_pytorch_tanh", "gelu_new")
FULL, SLIDING, RECURRENT = "full_attention", "sliding_attention", "linear_attention"

# Settings that change a model's arithmetic, and the values that the blocks implement unless an architecture says
# otherwise. Absent is always fine.
_USUAL_VALUES: dict[str, Collection[object]] = {
    "hidden_act": SILU,
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "attention_chunk_size": (),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "dual_chunk_attention_config": (),
    "llama_4_scaling": (),
}


class Routing(NamedTuple):
    """The options of `route`, and then those of `experts`."""

    top_k: int
    normalize: bool = True
    scoring: Scoring = "softmax"
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    activation: Activation = "silu"
    alpha: float = 0.0
    limit: float = 0.0


class DeltaSizes(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int

    @property
    def widths(self) -> list[int]:
        """Of a row's q, k and v."""
        return [self.key_heads * self.key_dim] * 2 + [self.value_heads * self.value_dim]


class LatentSizes(NamedTuple):
    """`ModelConfig.head_dim` counts the rotary columns."""

    rank: int
    key_dim: int
    value_dim: int
    interleaved: bool


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    q_heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    context: int
    """The most positions that the model takes."""
    windows: tuple[int | None, ...]
    """Each layer's sliding window."""
    rotaries: tuple[Rotary, ...] = field(repr=False)
    """Each layer's."""
    attention_scale: float | None = None
    """`None` is `1 / sqrt(head_dim)`."""
    norm_offset: float = 0.0
    """Is added to every norm's weight."""
    embedding_scale: float = 1.0
    routing: Routing | None = None
    """Of the layers that have experts."""
    delta: DeltaSizes | None = None
    """Of the gated delta layers, which keep a state in place of keys."""
    latent: LatentSizes | None = None
    layer_heads: tuple[tuple[int, int], ...] = ()
    """Each layer's `kv_heads` and `head_dim`, where they differ."""
    key_sources: tuple[int, ...] = ()
    """For each layer, the one whose keys and values it attends to, where some have none of their own."""
    logit_cap: float | None = None
    placeholders: tuple[tuple[int, int], ...] = ()
    """Each id that stands for an image or a sound, and the one that is embedded in its place."""
    adapter_scales: tuple[tuple[str, float], ...] = field(default=(), repr=False)
    """Each module that has a LoRA adapter, and what multiplies that adapter's result."""

    def heads_of(self, layer: int) -> tuple[int, int]:
        return self.layer_heads[layer] if self.layer_heads else (self.kv_heads, self.head_dim)


def rounded_to(dtype: torch.dtype, scale: float) -> float:
    """An embedding's scale has the model's dtype, as it had in training."""
    return torch.tensor(scale, device="cpu", dtype=torch.float32).to(dtype).item()


def require_at_most(config: Any, **limits: int) -> None:
    for name, most in limits.items():
        if (value := getattr(config, name)) > most:
            raise ValueError(f"the setting {name}={value} is not supported: the most is {most}")


def require_settings(config: Any, **values: Collection[object] | None) -> None:
    """Refuses what the blocks would ignore. `values` adds to the usual table, or with `None` allows any value."""
    rope = config.rope_parameters
    holders = [rope, *(each for each in rope.values() if isinstance(each, dict))]
    for name, supported in (_USUAL_VALUES | values).items():
        for value in (getattr(config, name, None), *(holder.get(name) for holder in holders)):
            if value is not None and supported is not None and value not in supported:
                shown = f"={value}" if isinstance(value, str | int | float) else ""
                raise ValueError(f"the setting {name}{shown} is not supported")


def layer_kinds(config: Any, allowed: Sequence[str]) -> list[str]:
    """Each layer's kind of attention. A configuration that lists none has the first allowed kind everywhere."""
    kinds = list(getattr(config, "layer_types", None) or [allowed[0]] * config.num_hidden_layers)
    if unknown := set(kinds) - set(allowed):
        raise ValueError(f"the setting layer_types={min(unknown)} is not supported for {config.model_type}")
    return kinds


def one_kind_of_layer(config: Any) -> list[str]:
    """For a model whose window, if it has one, covers every layer."""
    return layer_kinds(config, [FULL if config.sliding_window is None else SLIDING])


def usual_config(config: Any, kinds: Sequence[str], **more: Any) -> ModelConfig:
    """From a transformers configuration, given each layer's kind. `more` sets the fields that have defaults."""
    window, ropes = getattr(config, "sliding_window", None), config.rope_parameters
    if SLIDING in kinds and (window is None or window < 1):
        raise ValueError(f"sliding layers need a sliding_window of 1 or more, got {window}")
    rotaries = {kind: read_rotary(config, kind if kind in ropes else None) for kind in set(kinds)}
    first = layer_config(config, kinds[0])
    return ModelConfig(
        vocab_size=config.vocab_size,
        q_heads=config.num_attention_heads,
        kv_heads=first.num_key_value_heads,
        head_dim=head_size(first),
        norm_eps=config.rms_norm_eps,
        context=min(_context(int(config.max_position_embeddings), ropes.get(kind, ropes)) for kind in kinds),
        windows=tuple(window if kind == SLIDING else None for kind in kinds),
        rotaries=tuple(rotaries[kind] for kind in kinds),
        **more,
    )


def _context(stated: int, rope: dict[str, Any]) -> int:
    original = int(rope.get("original_max_position_embeddings") or stated)
    if rope["rope_type"] == "longrope":  # past this it changes the frequencies of every position
        return min(stated, original)
    # The recipes for these often leave `max_position_embeddings` at the unscaled length.
    if rope["rope_type"] in ("linear", "yarn"):
        return max(stated, int((rope.get("factor") or 1) * original))
    return stated
