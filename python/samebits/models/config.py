"""What the decoder takes from a transformers configuration, and what it refuses."""

import warnings
from dataclasses import dataclass
from typing import Any

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}

# The other types change their frequencies as a sequence grows, so a row would depend on the rows after it.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")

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

# Generation settings that would change the text, and their values that do nothing.
_NEUTRAL_GENERATION: dict[str, object] = {
    "do_sample": False,
    "num_beams": 1,
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "stop_strings": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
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

    @classmethod
    def from_transformers(cls, config: Any) -> "ModelConfig":
        _check_architecture(config)
        _check_settings(config)
        rope = config.rope_parameters
        context = config.max_position_embeddings
        if rope["rope_type"] == "yarn":  # Qwen's recipe leaves max_position_embeddings at the unscaled length
            context = max(context, int((rope.get("factor") or 1) * rope.get("original_max_position_embeddings", 0)))
        return cls(
            vocab_size=config.vocab_size,
            q_heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
            norm_eps=config.rms_norm_eps,
            context=context,
            windows=_windows(config),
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
    if rope.get("rope_type") not in _ROPE_TYPES:
        raise ValueError(f"rope_type {rope.get('rope_type')} is not supported; these are: {', '.join(_ROPE_TYPES)}")
    for name, supported in _SUPPORTED_VALUES.items():
        for value in (getattr(config, name, None), rope.get(name)):
            if value is not None and value not in supported:
                shown = f"={value}" if isinstance(value, str | int | float) else ""
                raise ValueError(f"the setting {name}{shown} is not supported")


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


def read_end_tokens(model: Any) -> tuple[int, ...]:
    """A transformers model's end tokens. Warns of its other generation settings, which the decoder does not apply."""
    generation = model.generation_config
    values = {name: getattr(generation, name, None) for name in _NEUTRAL_GENERATION}
    ignored = [f"{name}={value}" for name, value in values.items() if value not in (None, _NEUTRAL_GENERATION[name])]
    if ignored:
        warnings.warn(
            f"the model's {', '.join(ignored)} will not be applied: only the options passed are", stacklevel=3
        )
    ends = model.config.eos_token_id if generation.eos_token_id is None else generation.eos_token_id
    return (ends,) if isinstance(ends, int) else tuple(ends or ())
