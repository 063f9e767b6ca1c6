"""One file for each architecture: which blocks it has, and what its weights are called."""

from dataclasses import replace
from typing import Any

from samebits.models.architecture import Architecture
from samebits.models.architectures import (
    deepseek_v3,
    gemma3,
    gemma4,
    gpt_oss,
    llama,
    mistral,
    mixtral,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
)
from samebits.models.config import ModelConfig

ARCHITECTURES = (
    llama.LLAMA, mistral.MISTRAL, mixtral.MIXTRAL, qwen2.QWEN2, qwen3.QWEN3, qwen3_moe.QWEN3_MOE, *qwen3_5.QWEN3_5,
    gemma3.GEMMA3, gemma3.GEMMA3_WITH_VISION, gemma4.GEMMA4, gemma4.GEMMA4_WITH_VISION, phi3.PHI3, gpt_oss.GPT_OSS,
    deepseek_v3.DEEPSEEK_V3,
)  # fmt: skip


def read_architecture(config: Any) -> tuple[Architecture, ModelConfig]:
    """From a transformers configuration, or an error that names what is not supported."""
    known = next((each for each in ARCHITECTURES if each.model_type == config.model_type), None)
    named = config.architectures or [known.model_class if known else config.model_type]
    if known is None or known.model_class not in named:
        classes = ", ".join(each.model_class for each in ARCHITECTURES)
        raise ValueError(f"the architecture {named[0]} is not supported; these are: {classes}")
    code = (getattr(config, "auto_map", None) or {}).get("AutoModelForCausalLM")
    if code is not None and str(code).rpartition("--")[2] != known.own_code:  # it may begin with a repository
        raise ValueError(
            f"the setting auto_map is not supported: it replaces the model's code. If {code} computes what "
            f"transformers' {known.model_class} does, remove the setting"
        )
    if getattr(config, "quantization_config", None) is not None:
        raise ValueError("the setting quantization_config is not supported here, but only by Decoder.from_pretrained")
    own = known.read_config(config.get_text_config())
    return known, own if known.placeholders is None else replace(own, placeholders=known.placeholders(config))
