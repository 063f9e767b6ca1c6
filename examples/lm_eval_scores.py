"""Scores a small task with lm-eval-harness at two batch sizes, and counts the results that differ, before and after
`patch`. It needs `pip install lm-eval`, and downloads no dataset."""

import argparse
from typing import Any

import datasets
import lm_eval
import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from transformers import AutoModelForCausalLM, AutoTokenizer

import samebits
from samebits.integrations.transformers import patch

QUESTIONS = [
    {"question": "What do bees make?", "choices": ["honey", "cheese and butter"], "answer": 0},
    {"question": "Which planet is the closest one to the Sun?", "choices": ["Neptune", "Mercury"], "answer": 1},
    {
        "question": "A pond freezes on a cold night. What covers it in the morning?",
        "choices": ["ice", "warm sand"],
        "answer": 0,
    },
]
TASK = {
    "custom_dataset": lambda **_: datasets.DatasetDict(test=datasets.Dataset.from_list(QUESTIONS)),
    "test_split": "test",
    "doc_to_text": "Question: {{question}}\nAnswer:",
}
TASKS = [
    TASK | {
        "task": "choose", "output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    },
    TASK | {
        "task": "write", "output_type": "generate_until", "doc_to_target": "{{choices[answer]}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 8},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    },
]  # fmt: skip


def responses(model: Any, tokenizer: Any, batch_size: int) -> tuple[list[float], list[str]]:
    """The log-likelihood of each choice, and the text written for each question."""
    harness = HFLM(model, tokenizer=tokenizer, batch_size=batch_size, softmax_dtype=torch.float32)
    own_tasks = TaskManager(include_defaults=False)
    samples = lm_eval.simple_evaluate(harness, tasks=TASKS, task_manager=own_tasks, bootstrap_iters=0)["samples"]
    scores = [score for sample in samples["choose"] for score, _ in sample["filtered_resps"]]
    return scores, [sample["filtered_resps"][0] for sample in samples["write"]]


def count_changes(model: Any, tokenizer: Any) -> str:
    pairs = zip(responses(model, tokenizer, 1), responses(model, tokenizer, 8), strict=True)
    scores, texts = (f"{sum(a != b for a, b in zip(*pair, strict=True))} of {len(pair[0])}" for pair in pairs)
    return f"the batch size changed {scores} log-likelihoods and {texts} texts"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default=torch.device("cuda" if samebits.device_facts().sm else "cpu"))
    parser.add_argument("--patched-only", action="store_true")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16).to(arguments.device)
    if not arguments.patched_only:
        print("stock:", count_changes(model, tokenizer))
    patch(model)
    print("patched:", count_changes(model, tokenizer))


if __name__ == "__main__":
    main()
