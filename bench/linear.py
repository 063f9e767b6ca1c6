"""linear beside cuBLAS, in bfloat16, on drawn calls. It ends with each band's geometric mean and worst case."""

from collections import defaultdict
from functools import partial

import torch

import samebits
from drawn import LinearCall, linear_calls, summary
from harness import Benchmark, Case, Row
from timing import graph_us, in_turns, input_sets, machine, require_close


def measure(call: LinearCall) -> Row:
    sets = input_sets(2 * call.outputs * call.inputs)
    weights = torch.randn(sets, call.outputs, call.inputs, device="cuda", dtype=torch.bfloat16)
    x = torch.randn(call.rows, call.inputs, device="cuda", dtype=torch.bfloat16)
    require_close("samebits", samebits.linear(x, weights[0]), torch.nn.functional.linear(x, weights[0]))
    times = in_turns(
        ours_us=lambda: graph_us(lambda index: samebits.linear(x, weights[index]), sets),
        cublas_us=lambda: graph_us(lambda index: torch.nn.functional.linear(x, weights[index]), sets),
        constant_us=lambda: graph_us(lambda index: samebits.linear(x, weights[index], constant_weight=True), sets),
    )
    plan = samebits.plan_linear(call.rows, call.outputs, call.inputs, device=x.device)
    return times | {"ratio": times["ours_us"] / times["cublas_us"], "schedule": plan.schedule}


def main() -> None:
    benchmark = Benchmark(__doc__)
    benchmark.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = benchmark.parse_args()
    cases = (
        Case({"seed": seed, "call": place, **call._asdict()}, partial(measure, call))
        for seed in arguments.seeds
        for place, call in enumerate(linear_calls(seed))
    )
    bands = defaultdict(list)
    for row in benchmark.run(cases, arguments, machine):
        bands[f"seed {row['seed']}, {row['band']}"].append(float(str(row["ratio"])))
    for band, ratios in bands.items():
        print(f"# {band}: {summary(ratios)}")


if __name__ == "__main__":
    main()
