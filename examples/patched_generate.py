"""Counts the texts of transformers' own `generate` that batching and prompt lookup change, before and after `patch`."""

import argparse
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import samebits
from samebits.integrations.transformers import patch

REQUESTS = [
    "Describe how a canal lock works.",
    "Say 'the kettle is on' three times, then tell me a story about a kettle that would not boil.",
    "Write a Python function that counts the vowels in a string.",
    "Why do cats purr?",
]


def count_changes(model: Any, tokenizer: Any, new_tokens: int) -> str:
    def texts(requests: list[str], **options: int) -> list[str]:
        chats = [[{"role": "user", "content": request}] for request in requests]
        batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        ids = model.generate(**batch.to(model.device), max_new_tokens=new_tokens, do_sample=False, **options)
        return list(
            tokenizer.batch_decode(ids[:, batch.input_ids.shape[1] :][:, :new_tokens], skip_special_tokens=True)
        )

    alone = [texts([request])[0] for request in REQUESTS]
    drafted = [texts([request], prompt_lookup_num_tokens=4)[0] for request in REQUESTS]
    changed = [sum(a != b for a, b in zip(alone, other, strict=True)) for other in (texts(REQUESTS), drafted)]
    return f"of {len(REQUESTS)} texts, batching changed {changed[0]} and prompt lookup changed {changed[1]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default=torch.device("cuda" if samebits.device_facts().sm else "cpu"))
    parser.add_argument("--new-tokens", type=int, default=48)
    parser.add_argument("--patched-only", action="store_true")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16).to(arguments.device)
    if not arguments.patched_only:
        print("stock:", count_changes(model, tokenizer, arguments.new_tokens))
    patch(model)
    print("patched:", count_changes(model, tokenizer, arguments.new_tokens))


if __name__ == "__main__":
    main()
