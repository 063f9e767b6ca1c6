"""Peak GPU memory while decoding, on random bfloat16 weights of Llama-3.2-1B's shape."""

import argparse
from pathlib import Path
from typing import Any

import torch

import samebits
from generate import random_model
from timing import Row, report

NEW_TOKENS = 64


def measure(model: Any, batch: int, prompt_tokens: int) -> Row:
    weights = sum(parameter.nbytes for parameter in model.parameters())
    torch.cuda.empty_cache()
    decoder = samebits.Decoder.from_transformers(model, "cuda")
    torch.cuda.reset_peak_memory_stats()
    decoder.generate(torch.randint(0, 200, (batch, prompt_tokens)).tolist(), NEW_TOKENS, "ngram")
    token_bytes = 2 * 2 * model.config.num_hidden_layers * model.config.num_key_value_heads * model.config.head_dim
    cache = batch * (prompt_tokens + NEW_TOKENS) * token_bytes
    return {
        "batch": batch,
        "prompt_tokens": prompt_tokens,
        "weights_mb": weights / 1e6,
        "cache_mb": cache / 1e6,
        "allocated_over": torch.cuda.max_memory_allocated() / (weights + cache) - 1,
        "reserved_over": torch.cuda.max_memory_reserved() / (weights + cache) - 1,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, help="a CSV file to write")
    output = parser.parse_args().output
    with torch.device("cuda"):  # where random weights are quick to make
        model = random_model("1b").cpu()
    report((measure(model, *size) for size in ((1, 64), (1, 4096), (16, 1024))), output)


if __name__ == "__main__":
    main()
