"""sample and log_probs beside torch's ops, on bfloat16 logits of Llama 3's vocabulary."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import samebits
from harness import Benchmark, Case, Row
from timing import graph_us, input_sets, machine, require_close

VOCAB = 128256
CASES: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0.0},
    "temperature": {"temperature": 0.8},
    "top_k": {"temperature": 0.8, "top_k": 50},
    "top_p": {"temperature": 0.8, "top_p": 0.9},
    "all filters": {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "min_p": 0.05},
}


def with_torch(logits: Tensor, temperature: float, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0) -> Tensor:
    """The same distribution, with a full sort only where top-p has no top-k before it."""
    if temperature == 0:
        return logits.argmax(-1)
    ids = None
    if top_k or top_p < 1:
        logits, ids = logits.topk(top_k) if top_k else logits.sort(descending=True)
    weights = (logits.float() / temperature).softmax(-1)
    if top_p < 1:
        weights = weights * (weights.cumsum(-1) - weights < top_p)
    if min_p:
        weights = weights * (weights >= min_p * weights.amax(-1, keepdim=True))
    picks = (weights / torch.empty_like(weights).exponential_()).argmax(-1, keepdim=True)
    return picks if ids is None else ids.gather(-1, picks)


def sampling_us(logits: Tensor, options: dict[str, Any]) -> tuple[float, float]:
    """Our time and torch's, on `logits [sets, rows, vocabulary]`."""
    seeds, positions = torch.randint(0, 2**62, (2, *logits.shape[:2]))
    first = logits[0], seeds[0], positions[0]
    if not samebits.sample(*first, **options).equal(samebits.reference.sample(*first, **options)):
        raise AssertionError(f"sample is wrong with {options}")
    ours = graph_us(lambda i: samebits.sample(logits[i], seeds[i], positions[i], **options), len(logits))
    return ours, graph_us(lambda i: with_torch(logits[i], **options), len(logits))


def log_probs_us(logits: Tensor) -> tuple[float, float]:
    ids = torch.randint(0, VOCAB, (logits.shape[1], 1))

    def torch_log_probs(index: int) -> Tensor:
        return logits[index].log_softmax(-1, dtype=torch.float32).gather(-1, ids)

    require_close("log_probs", samebits.log_probs(logits[0], ids), torch_log_probs(0), 1e-5)
    ours = graph_us(lambda index: samebits.log_probs(logits[index], ids), len(logits))
    return ours, graph_us(torch_log_probs, len(logits))


def measure(case: str, rows: int) -> Row:
    logits = (3 * torch.randn(input_sets(2 * rows * VOCAB), rows, VOCAB)).bfloat16()
    ours, theirs = log_probs_us(logits) if case == "log_probs" else sampling_us(logits, CASES[case])
    return {"ours_us": ours, "torch_us": theirs, "ratio": ours / theirs}


def main() -> None:
    benchmark = Benchmark(__doc__)
    benchmark.add_argument("--rows", nargs="+", type=int, default=[1, 8, 64])
    arguments = benchmark.parse_args()
    torch.set_default_device("cuda")
    keys = [{"case": case, "rows": rows} for rows in arguments.rows for case in (*CASES, "log_probs")]
    benchmark.run((Case(key, partial(measure, **key)) for key in keys), arguments, machine)


if __name__ == "__main__":
    main()
