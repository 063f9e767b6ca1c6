"""How many greedy texts change when prompts are batched, or drafted: samebits beside transformers, in bfloat16."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import samebits
from harness import Benchmark, Case, Row
from timing import machine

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


def with_samebits(model: Any, tokenizer: Any) -> Generate:
    decoder = samebits.Decoder.from_transformers(model, tokenizer=tokenizer)

    def generate(prompts: list[str], draft: bool) -> list[list[int]]:
        results = decoder.generate(prompts, NEW_TOKENS, "ngram" if draft else None, DRAFT_TOKENS)
        return [result.tokens for result in results]

    return generate


ENGINES = {"samebits": with_samebits, "transformers": with_transformers}


def count_changes(generate: Generate, prompts: list[str]) -> dict[str, object]:
    batched = generate(prompts, False)
    drafted = [generate([prompt], True)[0] for prompt in prompts]
    alone = [generate([prompt], False)[0] for prompt in prompts]
    return {
        "prompts": len(prompts),
        "changed_by_batching": sum(a != b for a, b in zip(alone, batched, strict=True)),
        "changed_by_drafting": sum(a != b for a, b in zip(alone, drafted, strict=True)),
    }


def measure(engine: str, name: str, device: str) -> Row:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)
    chats = [[{"role": "user", "content": request}] for request in REQUESTS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    return {"device": device, **count_changes(ENGINES[engine](model, tokenizer), prompts)}


def main() -> None:
    benchmark = Benchmark(__doc__)
    benchmark.add_setting("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    benchmark.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = benchmark.parse_args()
    cases = (Case({"engine": name}, partial(measure, name, arguments.model, arguments.device)) for name in ENGINES)
    device = "CPU" if arguments.device == "cpu" else ""
    benchmark.run(cases, arguments, partial(machine, f"transformers {transformers.__version__}", device=device))


if __name__ == "__main__":
    main()
