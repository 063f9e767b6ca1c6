"""Times the schedules that linear's planner ranks highest, on drawn calls. Its cost model is fitted to such times."""

from collections.abc import Iterator
from functools import lru_cache, partial

import torch
from torch import Tensor

import samebits
from drawn import LinearCall, linear_calls
from harness import Benchmark, Case, Row
from samebits import QuantizedWeight
from samebits.ops.quantized_weight import WEIGHT_FORMATS, WeightFormat
from timing import graph_us, input_sets, machine


@lru_cache(maxsize=1)
def operands(call: LinearCall, form: WeightFormat | None) -> tuple[Tensor, list[Tensor | QuantizedWeight]]:
    def matrix() -> Tensor | QuantizedWeight:
        dense = torch.randn(call.outputs, call.inputs, device="cuda", dtype=torch.bfloat16)
        return samebits.quantize(dense, form) if form else dense

    x = torch.randn(call.rows, call.inputs, device="cuda", dtype=torch.bfloat16)
    return x, [matrix() for _ in range(input_sets(matrix().nbytes))]


def measure(call: LinearCall, form: WeightFormat | None, plan: samebits.LinearPlan) -> Row:
    x, weights = operands(call, form)
    time = graph_us(lambda index: samebits.linear(x, weights[index], schedule=plan.schedule), len(weights))
    return {"estimated_us": plan.estimated_us, "us": time}


def cases(seed: int, form: WeightFormat | None, count: int) -> Iterator[Case]:
    device = "cuda" if torch.cuda.is_available() else samebits.DeviceFacts()
    for call in dict.fromkeys(linear_calls(seed)):
        sizes = call.rows, call.outputs, call.inputs
        names = samebits.linear_schedules(*sizes, quantize=form, device=device)
        plans = [samebits.plan_linear(*sizes, quantize=form, schedule=name, device=device) for name in names]
        for plan in sorted(plans, key=lambda plan: plan.estimated_us)[:count]:
            key = {"format": form or "dense", **call._asdict(), "schedule": plan.schedule}
            yield Case(key, partial(measure, call, form, plan))


def main() -> None:
    benchmark = Benchmark(__doc__)
    benchmark.add_argument("--seed", type=int, default=10)
    benchmark.add_argument("--quantize", choices=WEIGHT_FORMATS)
    benchmark.add_argument("--count", type=int, default=20, help="the schedules to time for each call")
    arguments = benchmark.parse_args()
    benchmark.run(cases(arguments.seed, arguments.quantize, arguments.count), arguments, machine)


if __name__ == "__main__":
    main()
