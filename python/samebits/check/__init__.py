"""What `samebits check` runs: every clause of the promise, on calls of every op."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import torch

from samebits._errors import one_line
from samebits.check import attention_cases, cache_cases, row_cases
from samebits.check.case import Case, Inputs
from samebits.check.clauses import Clause, Trial, clauses_for
from samebits.ops.library import dtype_name

OPS: dict[str, Callable[[Inputs], Iterator[Case]]] = {
    cases.__name__: cases
    for cases in (
        attention_cases.attention, attention_cases.mla_attention, attention_cases.merge_attention,
        cache_cases.kv_write, cache_cases.rope_kv_write, cache_cases.kv_accept, cache_cases.mla_write,
        row_cases.linear, row_cases.embed, row_cases.rmsnorm, row_cases.add_rmsnorm, row_cases.gated_silu,
        row_cases.rope, row_cases.select, row_cases.sample, row_cases.log_probs, row_cases.candidate_head,
    )
}  # fmt: skip

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass
class Verdict:
    """Of one clause, for one op. With no comparisons, the clause does not apply."""

    comparisons: int = 0
    differences: list[str] = field(default_factory=list)
    refusal: str = ""
    """Why torch's op could not run a trial. An error in one of ours is raised."""

    def add(self, clause: Clause, case: Case, dtype: torch.dtype) -> None:
        for trial in clause(case):
            self.comparisons += 1
            if count := _differing(trial):
                total = sum(result.numel() for result in trial.wanted)
                self.differences.append(f"{trial.change} changed {count} of {total} elements in {dtype_name(dtype)}")


def _differing(trial: Trial) -> int:
    """Compares as integers, so that NaN equals itself and -0 differs from +0."""
    count = 0
    for got, wanted in zip(trial.got, trial.wanted, strict=True):
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            count += wanted.numel()
        else:
            integer = _INTEGER_OF_SIZE[got.element_size()]
            count += int((got.view(integer) != wanted.view(integer)).sum())
    return count


def check_op(op: str, device: torch.device, dtypes: Iterable[torch.dtype], of_torch: bool) -> dict[str, Verdict]:
    """Each clause's verdict on our op, or on torch's counterpart."""
    clauses = clauses_for(device)
    verdicts = {name: Verdict() for name in clauses}
    with torch.no_grad(), torch.cuda.device(device if device.type == "cuda" else -1):
        for dtype in dtypes:
            for ours in OPS[op](Inputs(device, dtype)):
                if (case := ours.for_torch() if of_torch else ours) is not None:
                    for name, clause in clauses.items():
                        try:
                            verdicts[name].add(clause, case, dtype)
                        except RuntimeError as error:
                            if not of_torch:
                                raise
                            verdicts[name].refusal = one_line(error)
    return verdicts
