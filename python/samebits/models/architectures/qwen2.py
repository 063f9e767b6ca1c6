"""Qwen2 and Qwen2.5: Llama's layers with biases on q, k and v. Each layer may have a sliding window."""

from typing import Any

from samebits.models.architecture import Architecture
from samebits.models.architectures import llama
from samebits.models.config import FULL, SLIDING, ModelConfig, layer_kinds, require_settings, usual_config


def read_config(config: Any) -> ModelConfig:
    require_settings(config)
    return usual_config(config, layer_kinds(config, [FULL, SLIDING]))


QWEN2 = Architecture("qwen2", "Qwen2ForCausalLM", read_config, llama.layer)
