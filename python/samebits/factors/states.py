"""Collects the hidden states that a transformers model gives its head."""

import inspect
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from samebits.factors.prompts import OPENINGS, REQUESTS
from samebits.models.chat import chat_ids, has_chat_format

Progress = Callable[[str, int, int], None]
"""Called with a stage's name, the steps done and the steps in all."""

_SAMPLED_TOKENS = 128  # after each prompt
_BATCH = 48
_PIECE_CHARACTERS, _PIECE_TOKENS = 1024, 256  # about as long as each other


@contextmanager
def _head_inputs(model: Any) -> Iterator[list[Tensor]]:
    """Whatever a model does after its last norm, this is what its head gets."""
    seen: list[Tensor] = []
    hook = model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    try:
        yield seen
    finally:
        hook.remove()


def _context(model: Any) -> int:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or 1 << 30


def _encode(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer.encode(text, verbose=False))


def prompt_ids(tokenizer: Any) -> list[list[int]]:
    def request_ids(request: str) -> list[int]:
        return chat_ids(tokenizer, request) if has_chat_format(tokenizer) else _encode(tokenizer, request + "\n")

    prompts = [_encode(tokenizer, opening) for opening in OPENINGS] + [request_ids(each) for each in REQUESTS]
    return [ids for ids in prompts if ids]


def _sample_batch(model: Any, prompts: list[list[int]], steps: int, generator: torch.Generator) -> Iterator[Tensor]:
    """The states `[B, H]` at each step. A longer prompt is fed on while the others sample, so none is padded."""
    start = min(map(len, prompts))
    ids, cache = torch.tensor([prompt[:start] for prompt in prompts], device=model.device), None
    # Most models still take their cache under its older name.
    cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    with _head_inputs(model) as seen:
        for position in range(start, start + steps):
            output = model(input_ids=ids, use_cache=True, **{cache_name: cache})
            yield seen.pop()[:, -1].float().cpu()
            probabilities = output.logits[:, -1].float().softmax(-1)
            if not probabilities.isfinite().all():
                raise ValueError("the model's logits are not finite")
            draws = torch.rand(len(prompts), 1, generator=generator, device="cpu").to(model.device)
            sampled = torch.searchsorted(probabilities.cumsum(-1), draws).clamp(max=probabilities.shape[1] - 1)
            tokens = [p[position] if position < len(p) else s for p, [s] in zip(prompts, sampled.tolist(), strict=True)]
            ids, cache = torch.tensor(tokens, device=model.device)[:, None], getattr(output, cache_name)


@torch.no_grad()
def sampled_states(model: Any, tokenizer: Any, positions: int, seed: int, progress: Progress) -> list[list[Tensor]]:
    """About `positions` states along text that the model samples: for each prompt, one `[n, H]` for each use of it."""
    prompts = [ids[-(_context(model) // 2) :] for ids in prompt_ids(tokenizer)]
    if not prompts:
        raise ValueError("the tokenizer turns every prompt into no tokens")
    random.Random(seed).shuffle(prompts)
    steps = min(_SAMPLED_TOKENS, _context(model) // 2, max(positions // len(prompts), 16))
    # By length, so that a batch spends few steps on feeding prompts.
    uses = sorted((use % len(prompts) for use in range(max(-(-positions // steps), 2))), key=lambda i: len(prompts[i]))
    batches = [uses[first : first + _BATCH] for first in range(0, len(uses), _BATCH)]

    generator = torch.Generator().manual_seed(seed)
    states: dict[int, list[Tensor]] = {}
    for done, batch in enumerate(batches):
        columns = []
        for column in _sample_batch(model, [prompts[index] for index in batch], steps, generator):
            columns.append(column)
            progress("sampling", done * steps + len(columns), len(batches) * steps)
        for index, sequence in zip(batch, torch.stack(columns, 1), strict=True):
            states.setdefault(index, []).append(sequence)
    return [states[index] for index in sorted(states)]


@torch.no_grad()
def text_states(model: Any, tokenizer: Any, texts: Sequence[str], positions: int, progress: Progress) -> list[Tensor]:
    """Up to about `positions` states: one `[n, H]` for each piece, from pieces spread evenly over the texts."""
    starts = [(text, first) for text in texts for first in range(0, len(text), _PIECE_CHARACTERS)]
    count = min(len(starts), max(positions // _PIECE_TOKENS, 2))
    states = []
    with _head_inputs(model) as seen:
        for done in range(count):
            text, first = starts[done * len(starts) // count]
            piece = text[first : first + _PIECE_CHARACTERS]
            if ids := _encode(tokenizer, piece)[: min(_context(model), 2 * _PIECE_TOKENS)]:
                model(input_ids=torch.tensor([ids], device=model.device), use_cache=False)
                states.append(seen.pop()[0].float().cpu())
            progress("reading", done + 1, count)
    return states
