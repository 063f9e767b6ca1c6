"""What `samebits check` runs: every clause of the promise, on calls of every op."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from samebits._errors import one_line
from samebits.check.case import Case
from samebits.check.clauses import Clause, Trial, clauses_for
from samebits.check.inputs import INTEGER_OF_SIZE, Inputs
from samebits.check.spec import OpSpec
from samebits.ops.library import dtype_name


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
            integer = INTEGER_OF_SIZE[got.element_size()]
            count += int((got.view(integer) != wanted.view(integer)).sum())
    return count


def check_op(spec: OpSpec, device: torch.device, dtypes: Iterable[torch.dtype], of_torch: bool) -> dict[str, Verdict]:
    """Each clause's verdict on our op, or on torch's counterpart."""
    clauses = clauses_for(device)
    verdicts = {name: Verdict() for name in clauses}
    with torch.no_grad(), torch.cuda.device(device if device.type == "cuda" else -1):
        for dtype in dtypes:
            for ours in spec.cases(Inputs(device, dtype)):
                if (case := ours.for_torch() if of_torch else ours) is not None:
                    for name, clause in clauses.items():
                        try:
                            verdicts[name].add(clause, case, dtype)
                        except RuntimeError as error:
                            if not of_torch:
                                raise
                            verdicts[name].refusal = one_line(error)
    return verdicts
