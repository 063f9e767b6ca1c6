"""Loads a LoRA adapter that peft has saved, through peft."""

import warnings
from pathlib import Path
from typing import Any

import torch

from samebits._errors import first_of
from samebits._extras import import_extra
from samebits.models.adapters import plain_name
from samebits.models.architecture import WITH_VISION, Architecture
from samebits.models.checkpoint import loading
from samebits.models.folder import ADAPTER, ModelName


def load_adapter_config(adapter: ModelName) -> Any:
    if Path(adapter).is_dir() and not Path(adapter, ADAPTER).is_file():
        raise OSError(f"the folder {adapter} has no {ADAPTER}")
    peft = import_extra("peft", "peft")
    with loading("adapter", adapter, [ADAPTER], None) as (_, source):
        config = peft.PeftConfig.from_pretrained(source)
    if not isinstance(config, peft.LoraConfig):
        raise ValueError(f"the adapter {adapter} is not supported: it has a {type(config).__name__}, and not LoRA's")
    return config


def add_adapter(model: Any, adapter: ModelName, config: Any, architecture: Architecture) -> None:
    """In place. The caller's random numbers are left alone, though peft draws some."""
    with (
        loading("adapter", adapter, [ADAPTER], None) as (_, source),
        torch.device("cpu"),
        torch.random.fork_rng(devices=[]),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")  # the faults that it warns of are refused here
        report = (
            import_extra("peft")
            .PeftModel(model, config)
            .load_adapter(
                source, "default", torch_device="cpu", key_mapping={rf"^{WITH_VISION}\.": f"{architecture.trunk}."}
            )
        )
    unknown = [name for name in report.unexpected_keys if architecture.is_used(plain_name(name))]
    for fault, tensors in (("lacks", report.missing_keys), ("holds the unknown tensor", unknown)):
        if tensors:
            raise ValueError(f"the adapter {adapter} {fault} {first_of(tensors)}")
