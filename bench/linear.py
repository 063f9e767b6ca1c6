"""linear beside cuBLAS, in bfloat16, on the projections of Llama-3.2-1B and Llama-3.1-8B."""

from functools import partial

import torch

import samebits
from harness import Benchmark, Case, Row
from timing import graph_us, input_sets, machine, read_floor_us, require_close

SHAPES = [
    (3072, 2048), (2048, 2048), (16384, 2048), (2048, 8192),
    (6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (128256, 4096),
]  # fmt: skip


def measure(outputs: int, inputs: int, rows: int) -> Row:
    nbytes = 2 * outputs * inputs
    sets = input_sets(nbytes)
    weights = torch.randn(sets, outputs, inputs, device="cuda", dtype=torch.bfloat16)
    x = torch.randn(rows, inputs, device="cuda", dtype=torch.bfloat16)
    require_close("samebits", samebits.linear(x, weights[0]), torch.nn.functional.linear(x, weights[0]))
    ours = graph_us(lambda index: samebits.linear(x, weights[index], constant_weight=True), sets)
    cublas = graph_us(lambda index: torch.nn.functional.linear(x, weights[index]), sets)
    return {
        "ours_us": ours,
        "default_us": graph_us(lambda index: samebits.linear(x, weights[index]), sets),
        "cublas_us": cublas,
        "ratio": ours / cublas,
        "read_share": read_floor_us(nbytes) / ours,
    }


def main() -> None:
    benchmark = Benchmark(__doc__)
    benchmark.add_argument("--rows", nargs="+", type=int, default=[1, 8, 16, 64, 2048])
    arguments = benchmark.parse_args()
    keys = [{"outputs": n, "inputs": k, "rows": rows} for rows in arguments.rows for n, k in SHAPES]
    benchmark.run((Case(key, partial(measure, **key)) for key in keys), arguments, machine)


if __name__ == "__main__":
    main()
