"""Mistral: Llama's layers, which may all have a sliding window."""

from typing import Any

from samebits.models.architecture import Architecture
from samebits.models.architectures import llama
from samebits.models.config import ModelConfig, one_kind_of_layer, require_settings, usual_config


def read_config(config: Any) -> ModelConfig:
    require_settings(config)
    return usual_config(config, one_kind_of_layer(config))


MISTRAL = Architecture("mistral", "MistralForCausalLM", read_config, llama.layer)
