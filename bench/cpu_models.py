"""The modes of bench/cpu.py that time a whole model."""

import argparse
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

import samebits
from harness import Case, Row
from samebits.models.blocks import CacheSize, PassInputs
from timing import interleaved_ms, require_close

SMALL_MODEL, LARGER_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
MODEL_DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32}
PASSES = {"step": (128, 1), "prefill": (0, 512)}  # the tokens in the cache, and the new ones

LastLogits = Callable[[int, Sequence[int]], Tensor]
"""Runs tokens after as many as the first argument says, which an earlier call has cached."""


def passes_of(decoder: samebits.Decoder, capacity: int) -> Callable[[int, Sequence[int], int], Tensor]:
    """Runs tokens after as many as the first argument says, and gives the logits of as many as the last one says."""
    model = decoder._model
    cache = model.new_cache(CacheSize(1, capacity))

    def run(start: int, tokens: Sequence[int], logit_rows: int) -> Tensor:
        rows = len(tokens)
        positions, wanted = torch.arange(start, start + rows), torch.arange(rows - logit_rows, rows)
        offsets, lengths = torch.tensor([0, rows]), torch.tensor([start + rows])
        inputs = PassInputs(torch.tensor(tokens), positions, positions, offsets, lengths, wanted=wanted)
        return model.head(model.forward(inputs, cache))

    return run


def model_times(arguments: argparse.Namespace) -> dict[str, float]:
    """One greedy step after 128 tokens, from the token going in to the next one coming out, in each dtype."""
    from transformers import AutoModelForCausalLM

    source, prompt, calls = arguments.model or SMALL_MODEL, list(range(1000, 1128)), {}

    def add_calls(name: str, dtype: torch.dtype) -> None:
        theirs = AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
        decoder = samebits.Decoder.from_pretrained(source, "cpu", dtype)
        cache = theirs(torch.tensor([prompt])).past_key_values
        ours = passes_of(decoder, len(prompt) + 5)
        ours(0, prompt, 0)

        def their_step(_: int) -> int:
            token = int(theirs(torch.tensor([[7]]), past_key_values=cache).logits[0, -1].argmax())
            cache.crop(-1)
            return token

        def our_pass(rows: int) -> Callable[[int], object]:
            return lambda _: samebits.select(ours(len(prompt), [7] * rows, rows)).first.tolist()

        weights = torch.ones(sum(parameter.nbytes for parameter in theirs.parameters()) // 4)
        calls[f"{name} transformers"], calls[f"{name} read"] = their_step, lambda _: weights.sum()
        calls[f"{name} step"], calls[f"{name} verify"] = our_pass(1), our_pass(5)

    for name, dtype in MODEL_DTYPES.items():
        add_calls(name, dtype)
    return interleaved_ms(calls, 5 * arguments.seconds)


def model(arguments: argparse.Namespace) -> Iterator[Case]:
    """The ratio is over transformers in its faster dtype, so either case times both dtypes."""
    times = cache(partial(model_times, arguments))

    def measure(name: str) -> Row:
        their_best = min(times()[f"{dtype} transformers"] for dtype in MODEL_DTYPES)
        row = {f"{part}_ms": times()[f"{name} {part}"] for part in ("step", "transformers", "read", "verify")}
        return {**row, "ratio": row["step_ms"] / their_best, "verify_ratio": row["verify_ms"] / row["step_ms"]}

    return (Case({"dtype": name}, partial(measure, name)) for name in MODEL_DTYPES)


def load_engines(source: str, capacity: int) -> dict[str, LastLogits]:
    """All three in bfloat16, and llama.cpp with and without its flash attention."""
    from transformers import AutoModelForCausalLM, DynamicCache

    from llama_cpp_peer import LlamaCpp, write_gguf

    ours = passes_of(samebits.Decoder.from_pretrained(source, "cpu", torch.bfloat16), capacity)
    theirs, their_cache = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16), DynamicCache()

    def transformers(start: int, tokens: Sequence[int]) -> Tensor:
        if surplus := their_cache.get_seq_length() - start:
            their_cache.crop(-surplus)
        return theirs(torch.tensor([tokens]), past_key_values=their_cache, logits_to_keep=1).logits[0, -1]

    with tempfile.TemporaryDirectory() as folder:
        write_gguf(theirs, path := Path(folder) / "model.gguf")
        return {
            "ours": lambda start, tokens: ours(start, tokens, 1)[0],
            "transformers": transformers,
            "llama_cpp": LlamaCpp(path, capacity, flash_attention=False).last_logits,
            "llama_cpp_flash": LlamaCpp(path, capacity, flash_attention=True).last_logits,
        }


def engines(arguments: argparse.Namespace) -> Iterator[Case]:
    """From the tokens going in to the last one's logits coming out. The ratio is over llama.cpp's faster form."""
    loaded = cache(partial(load_engines, arguments.model or LARGER_MODEL, max(map(sum, PASSES.values()))))

    def measure(cached: int, new: int) -> Row:
        tokens = list(range(1000, 1000 + cached + new))
        for run in loaded().values() if cached else ():
            run(0, tokens[:cached])
        calls = {f"{name}_ms": lambda _, run=run: run(cached, tokens[cached:]) for name, run in loaded().items()}
        for name, call in calls.items():
            require_close(name, call(0).clone(), calls["ours_ms"](0), 0.1)
        times = interleaved_ms(calls, 10 * arguments.seconds)
        return {**times, "ratio": times["ours_ms"] / min(times["llama_cpp_ms"], times["llama_cpp_flash_ms"])}

    return (Case({"pass": name}, partial(measure, *sizes)) for name, sizes in PASSES.items())
