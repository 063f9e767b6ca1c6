"""From a model to factors with a measured recall."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.factors.file import Factors
from samebits.factors.fit import check_fit, fit_factors
from samebits.factors.recall import Recall, measure_recall
from samebits.factors.states import Progress, sampled_states, text_states
from samebits.models.checkpoint import load_tokenizer, load_transformers_model
from samebits.ops.device import DeviceLike, require_supported, resolve_device
from samebits.ops.quantized_up import Quantization

DEFAULT_POSITIONS = 16_384
_HELD_OUT = 8  # every eighth prompt, and every eighth piece of text
_SMALL_MODEL = 2e9  # parameters


def _head_weight(model: Any) -> Tensor:
    head = model.get_output_embeddings()
    if not isinstance(head, torch.nn.Linear) or (head.bias is not None and head.bias.any()):
        raise ValueError("factorize: the model's head needs to be one matrix with no bias")
    return head.weight.detach()


def _load(name: str | os.PathLike[str], device: torch.device) -> tuple[Any, Tensor]:
    """The model, ready to run, and its head in the checkpoint's dtype."""
    model = load_transformers_model(name).to(device)
    if device.type == "cpu":
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = tensor.data.clone()  # out of the mapped files, which may change during the minutes to come
    lm_head = _head_weight(model)
    if device.type == "cpu" and model.num_parameters() < _SMALL_MODEL:
        model.float()  # on most CPUs, torch multiplies 16-bit matrices many times slower
    return model, lm_head


def split_states(groups: Sequence[Sequence[Tensor]]) -> tuple[list[Tensor], list[Tensor]]:
    """States to fit on, and states held out. A group is never divided, and a lone one is fitted on."""
    sides: tuple[list[Tensor], list[Tensor]] = [], []
    for index, group in enumerate(groups):
        sides[index % _HELD_OUT == 1].extend(group)
    return sides


def factorize(
    model: Any,
    rank: int | None,
    *,
    quantize: Quantization | None = None,
    texts: Sequence[str] = (),
    tokenizer: Any = None,
    positions: int = DEFAULT_POSITIONS,
    seed: int = 0,
    device: DeviceLike = None,
    progress: Progress | None = None,
) -> tuple[Factors, dict[str, list[Recall]]]:
    """Fits factors to a model's head, on text that the model samples and on `texts`.

    Returns them with their recall on positions that they were not fitted on, under `"sampled"` and, given more than
    1,024 characters of `texts`, under `"text"`.

    Args:
        model: a hub name, a folder, or a transformers causal language model, which then needs `tokenizer`.
        rank: `None` skips the projection, and needs `quantize`.
        texts: the texts themselves, not file names.
        positions: how many to sample; about as many again are taken from `texts`, if they are that long.
        device: where to run a model that is given by name. The default is the GPU, if there is one.
        progress: called with a stage's name, the steps done and the steps in all.
    """
    if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
        raise ValueError("factorize: texts needs to be a list of strings")
    if positions < 1 or not 0 <= seed < 1 << 64:
        raise ValueError(
            f"factorize: positions needs to be 1 or more and seed from 0 to 2^64 - 1, got {positions} and {seed}"
        )
    if isinstance(model, str | os.PathLike):
        name = model
        model, lm_head = _load(name, resolve_device(device))
        tokenizer = load_tokenizer(name) if tokenizer is None else tokenizer
    elif device is not None:
        raise ValueError("factorize: device goes with a model's name; a loaded model runs where it is")
    else:
        lm_head = _head_weight(model)
    if tokenizer is None:
        raise ValueError("factorize: the model needs a tokenizer, and has none")
    check_fit("factorize", lm_head, rank, quantize)
    require_supported(lm_head.device)

    report = progress or (lambda *_: None)
    sources = {
        "sampled": split_states(sampled_states(model, tokenizer, positions, seed, report)),
        "text": split_states([[piece] for piece in text_states(model, tokenizer, texts, positions, report)]),
    }
    report("fitting", 0, 1)
    fitted = torch.cat([states for kept, _ in sources.values() for states in kept])
    factors = fit_factors(lm_head, fitted, rank, quantize=quantize)
    report("fitting", 1, 1)
    report("measuring", 0, 1)
    recalls = {
        source: measure_recall(factors, lm_head, torch.cat(held)) for source, (_, held) in sources.items() if held
    }
    report("measuring", 1, 1)
    return factors, recalls
