"""Peak GPU memory while decoding, on random bfloat16 weights of Llama-3.2-1B's shape."""

from functools import cache, partial
from typing import Any

import torch

import samebits
from generate import random_model
from harness import Benchmark, Case, Row
from timing import machine

NEW_TOKENS = 64


@cache
def model_on_cpu() -> Any:
    with torch.device("cuda"):  # where random weights are quick to make
        return random_model("1b").cpu()


def measure(batch: int, prompt_tokens: int) -> Row:
    model = model_on_cpu()
    weights = sum(parameter.nbytes for parameter in model.parameters())
    torch.cuda.empty_cache()
    decoder = samebits.Decoder.from_transformers(model, "cuda")
    torch.cuda.reset_peak_memory_stats()
    decoder.generate(torch.randint(0, 200, (batch, prompt_tokens)).tolist(), NEW_TOKENS, "ngram")
    token_bytes = 2 * 2 * model.config.num_hidden_layers * model.config.num_key_value_heads * model.config.head_dim
    cache_bytes = batch * (prompt_tokens + NEW_TOKENS) * token_bytes
    return {
        "weights_mb": weights / 1e6,
        "cache_mb": cache_bytes / 1e6,
        "allocated_over": torch.cuda.max_memory_allocated() / (weights + cache_bytes) - 1,
        "reserved_over": torch.cuda.max_memory_reserved() / (weights + cache_bytes) - 1,
    }


def main() -> None:
    benchmark = Benchmark(__doc__)
    keys = [{"batch": batch, "prompt_tokens": tokens} for batch, tokens in ((1, 64), (1, 4096), (16, 1024))]
    benchmark.run((Case(key, partial(measure, **key)) for key in keys), benchmark.parse_args(), machine)


if __name__ == "__main__":
    main()
