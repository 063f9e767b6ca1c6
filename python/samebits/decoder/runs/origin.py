"""What a run's bits depend on besides its prompts, and words for how two such origins differ."""

import hashlib
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from typing import Any

import torch

from samebits._host import ORDER_VERSION
from samebits.decoder.decoder import Decoder
from samebits.decoder.runs.format import Header
from samebits.models.stored import Held, values_of
from samebits.models.transformer import Transformer
from samebits.ops.device import device_facts
from samebits.ops.library import dtype_name

_DIFFERENCES = {
    "order_version": "version {theirs} of the orders of sums, and this samebits has version {ours}",
    "device": "another kind of device: {theirs}, not {ours}",
    "dtype": "the dtype {theirs}, not {ours}",
    "quantize": "quantize={theirs}, not {ours}",
    "weights_digest": "other weights: those of {model}",
    "config_digest": "another model configuration: that of {model}",
    "tokenizer_digest": "another tokenizer: that of {model}",
    "release": "samebits {theirs}, and this is {ours}; bits are promised only within a release",
    "input_digest": "other prompts or settings, or a chat template that gave other tokens",
}


def first_difference(header: Header, ours: Mapping[str, Any]) -> str | None:
    """Words that follow "it was made with", for the first of these fields in which a header differs."""
    model = header.model + (f" at revision {header.revision}" if header.revision else "")
    for name, words in _DIFFERENCES.items():
        if name in ours and (theirs := getattr(header, name)) != ours[name]:
            return words.format(theirs=theirs, ours=ours[name], model=model)
    return None


def arithmetic_of(device: torch.device) -> dict[str, Any]:
    """The CPU has one set of bits, and so has each GPU generation."""
    sm = device_facts(device).sm
    return {"device": f"sm{sm}" if sm else "cpu", "order_version": ORDER_VERSION}


def digests_of(decoder: Decoder) -> dict[str, Any]:
    model, tokenizer = decoder._model, decoder.tokenizer
    # A field at its default is left out, so that a new one changes no digest.
    numbers = {f.name: value for f in fields(model.config) if (value := getattr(model.config, f.name)) != f.default}
    return {
        "dtype": dtype_name(decoder.dtype),
        "weights_digest": _weights_digest(model),
        "config_digest": _digest([model.architecture.model_type, numbers]),
        "tokenizer_digest": None if tokenizer is None else _digest(tokenizer.get_vocab()),
    }


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _weights_digest(model: Transformer) -> str:
    """Of the values that the model computes with, so neither the files' layout nor ours plays a part."""

    def described(weight: Held) -> list[object]:
        values = values_of(weight)
        return [
            list(values.shape),
            hashlib.sha256(values.contiguous().view(torch.uint8).cpu().numpy().data).hexdigest(),
        ]

    weights = model.named_weights()
    with ThreadPoolExecutor(4) as pool:
        return _digest(dict(zip(weights, pool.map(described, weights.values()), strict=True)))
