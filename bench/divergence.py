"""How many greedy texts change when prompts are batched, or drafted: samebits beside transformers, in bfloat16."""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import samebits
from timing import Row, report

NEW_TOKENS, DRAFT_TOKENS = 96, 4
REQUESTS = [
    "How do glaciers shape a valley?",
    "Write a Python function that merges two sorted lists, and explain each line.",
    "Describe how to bake a loaf of rye bread, step by step.",
    "What are the causes and effects of inflation?",
    "Tell me a long story about a lighthouse keeper who is afraid of the dark.",
    "Compare TCP with UDP in detail.",
    "Write a polite email that asks a landlord to mend a tap.",
    "Why did the Roman Empire fall?",
    "A train leaves at 9:15 and covers 210 km at 84 km/h. When does it arrive? Show your working.",
    "Plan a three-day visit to Lisbon.",
    "Explain to a child how the heart works.",
    "Give me ten tips for learning to play the cello.",
]

Generate = Callable[[list[str], bool], list[list[int]]]
"""Prompts, and whether to draft, in; each prompt's new tokens, up to its end token, out."""


def with_transformers(model: Any, tokenizer: Any) -> Generate:
    def generate(prompts: list[str], draft: bool) -> list[list[int]]:
        batch = tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left").to(model.device)
        lookup = DRAFT_TOKENS if draft else None
        # cuDNN would build a new plan for every length.
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            rows = model.generate(**batch, max_new_tokens=NEW_TOKENS, do_sample=False, prompt_lookup_num_tokens=lookup)
        new, end = rows[:, batch.input_ids.shape[1] :][:, :NEW_TOKENS].tolist(), tokenizer.eos_token_id
        return [tokens[: tokens.index(end) + 1] if end in tokens else tokens for tokens in new]

    return generate


def with_samebits(decoder: samebits.Decoder) -> Generate:
    def generate(prompts: list[str], draft: bool) -> list[list[int]]:
        results = decoder.generate(prompts, NEW_TOKENS, "ngram" if draft else None, DRAFT_TOKENS)
        return [result.tokens for result in results]

    return generate


def count_changes(generate: Generate, prompts: list[str]) -> dict[str, object]:
    batched = generate(prompts, False)
    drafted = [generate([prompt], True)[0] for prompt in prompts]
    alone = [generate([prompt], False)[0] for prompt in prompts]
    return {
        "prompts": len(prompts),
        "changed_by_batching": sum(a != b for a, b in zip(alone, batched, strict=True)),
        "changed_by_drafting": sum(a != b for a, b in zip(alone, drafted, strict=True)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--output", type=Path, help="a CSV file to write")
    arguments = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16).to(
        arguments.device
    )
    chats = [[{"role": "user", "content": request}] for request in REQUESTS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    engines = {
        "samebits": with_samebits(samebits.Decoder.from_transformers(model, tokenizer=tokenizer)),
        "transformers": with_transformers(model, tokenizer),
    }

    def rows() -> Iterator[Row]:
        for name, generate in engines.items():
            yield {"engine": name, "device": arguments.device, **count_changes(generate, prompts)}

    report(rows(), arguments.output, f"transformers {transformers.__version__}")


if __name__ == "__main__":
    main()
