"""What the decoder takes from a transformers configuration, and what it refuses."""

from dataclasses import dataclass, field
from typing import Any

from samebits.models.rotary import Rotary, read_rotary

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}

# Settings that change the model's arithmetic, and the values that the decoder implements. Absent is always fine.
_SUPPORTED_VALUES: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "quantization_config": (),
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
    rotary: Rotary = field(repr=False)

    @classmethod
    def from_transformers(cls, config: Any) -> "ModelConfig":
        _check_architecture(config)
        _check_settings(config)
        rotary = read_rotary(config)
        return cls(
            vocab_size=config.vocab_size,
            q_heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
            norm_eps=config.rms_norm_eps,
            context=_context(config),
            windows=_windows(config),
            rotary=rotary,
        )


def _check_architecture(config: Any) -> None:
    known = ARCHITECTURES.get(config.model_type)
    named = config.architectures or [known or config.model_type]
    if known not in named:
        raise ValueError(
            f"the architecture {named[0]} is not supported; these are: {', '.join(ARCHITECTURES.values())}"
        )
    if "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {}):
        raise ValueError("the setting auto_map is not supported: it replaces the model's code")


def _check_settings(config: Any) -> None:
    rope = config.rope_parameters
    for name, supported in _SUPPORTED_VALUES.items():
        for value in (getattr(config, name, None), rope.get(name)):
            if value is not None and value not in supported:
                shown = f"={value}" if isinstance(value, str | int | float) else ""
                raise ValueError(f"the setting {name}{shown} is not supported")


def _context(config: Any) -> int:
    """The recipes for `linear` and `yarn` often leave `max_position_embeddings` at the unscaled length."""
    rope, stated = config.rope_parameters, int(config.max_position_embeddings)
    if rope["rope_type"] not in ("linear", "yarn"):
        return stated
    return max(stated, int((rope.get("factor") or 1) * (rope.get("original_max_position_embeddings") or stated)))


def _windows(config: Any) -> tuple[int | None, ...]:
    window = getattr(config, "sliding_window", None)
    # As in transformers, Qwen chooses layer by layer, Mistral's window covers every layer, and Llama has none.
    uniform = "sliding_attention" if config.model_type == "mistral" and window is not None else "full_attention"
    kinds = getattr(config, "layer_types", None) or [uniform] * config.num_hidden_layers
    allowed = {"full_attention", "sliding_attention"} if config.model_type.startswith("qwen") else {uniform}
    if unknown := set(kinds) - allowed:
        raise ValueError(f"the setting layer_types={min(unknown)} is not supported for {config.model_type}")
    if config.model_type == "llama" and window is not None:
        raise ValueError(f"the setting sliding_window={window} is not supported for llama")
    if "sliding_attention" in kinds and (window is None or window < 1):
        raise ValueError(f"sliding layers need a sliding_window of 1 or more, got {window}")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)
