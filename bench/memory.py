"""Peak GPU memory while decoding, on random bfloat16 weights of Llama-3.2-1B's shape."""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers

import samebits
from timing import Row, report

CONFIG = transformers.LlamaConfig(
    vocab_size=128256, hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, num_attention_heads=32,
    num_key_value_heads=8, max_position_embeddings=8192, tie_word_embeddings=True, eos_token_id=None,
)  # fmt: skip
NEW_TOKENS = 64


def measure(model: Any, batch: int, prompt_tokens: int) -> Row:
    weights = sum(parameter.nbytes for parameter in model.parameters())
    torch.cuda.empty_cache()
    decoder = samebits.Decoder.from_transformers(model, "cuda")
    torch.cuda.reset_peak_memory_stats()
    decoder.generate(torch.randint(0, 200, (batch, prompt_tokens)).tolist(), NEW_TOKENS, "ngram")
    token_bytes = 2 * 2 * CONFIG.num_hidden_layers * CONFIG.num_key_value_heads * CONFIG.head_dim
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
        model = transformers.AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16).cpu()
    report((measure(model, *size) for size in ((1, 64), (1, 4096), (16, 1024))), output)


if __name__ == "__main__":
    main()
