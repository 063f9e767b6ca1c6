"""linear on int4 and float8 weights, beside the kernels in vLLM's wheel, on the projections of Llama-3.1-8B.

Only the wheel's compiled library is loaded, so `pip install --no-deps vllm==0.36.0` is enough. Without it, the peers'
columns stay empty.
"""

import importlib.util
import runpy
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

import samebits
from drawn import MODELS
from harness import Benchmark, Case, Row
from samebits.ops.quantized_weight import WEIGHT_FORMATS, WeightFormat
from timing import graph_us, in_turns, input_sets, machine, require_close

GROUP = 128  # of int4, with no zero points, as in the checkpoints that Marlin and Machete are tuned for; and a block
Timers = dict[str, Callable[[], float]]


@cache
def load_vllm() -> int | None:
    """Registers vLLM's ops, and gives its number for the type of int4 codes."""
    package = importlib.util.find_spec("vllm")
    if package is None or not package.submodule_search_locations:
        return None
    folder = Path(package.submodule_search_locations[0])
    torch.ops.load_library(str(folder / "_C_stable_libtorch.abi3.so"))  # type: ignore[no-untyped-call]
    return int(runpy.run_path(str(folder / "scalar_type.py"))["scalar_types"].uint4b8.id)


def int4_peers(x: Tensor, outputs: int, sets: int) -> Timers:
    """On random bits in their own layouts, so their results are not checked."""
    vllm, code_type, (rows, inputs) = torch.ops._C, load_vllm(), x.shape
    codes = torch.randint(-(2**31), 2**31 - 1, (sets, inputs // 16, 2 * outputs), dtype=torch.int32, device=x.device)
    scales = torch.randn(sets, inputs // GROUP, outputs, dtype=x.dtype, device=x.device) / 100
    locks = codes.new_zeros(4 * samebits.device_facts(x.device).sm_count)
    packed = [vllm.machete_prepack_B(each.view(outputs, -1).T, x.dtype, code_type, x.dtype) for each in codes]

    def marlin(index: int) -> None:
        weight = codes[index], None, scales[index], None, None
        vllm.marlin_gemm(x, None, *weight, locks, code_type, rows, outputs, inputs, False, True, False)

    def machete(index: int) -> None:
        vllm.machete_mm(x, packed[index], code_type, None, scales[index], None, GROUP, None, None, None)

    return {"marlin_us": partial(graph_us, marlin, sets), "machete_us": partial(graph_us, machete, sets)}


def float8_peers(x: Tensor, outputs: int, sets: int) -> Timers:
    """CUTLASS needs x in float8, in whole fours of rows. The time to quantise x is left out."""
    rows, inputs = -(-len(x) // 4) * 4, x.shape[1]
    codes = [torch.randn(outputs, inputs, device=x.device).to(torch.float8_e4m3fn).T for _ in range(sets)]
    scales = torch.rand(outputs // GROUP, inputs // GROUP, device=x.device).T
    x_codes = torch.randn(rows, inputs, device=x.device).to(torch.float8_e4m3fn)
    x_scales, out = torch.rand(inputs // GROUP, rows, device=x.device).T, x.new_empty(rows, outputs)

    def cutlass(index: int) -> None:
        torch.ops._C.cutlass_scaled_mm(out, x_codes, codes[index], x_scales, scales, None)

    return {"cutlass_us": partial(graph_us, cutlass, sets)}


def measure(form: WeightFormat, outputs: int, inputs: int, rows: int) -> Row:
    dense = torch.randn(input_sets(2 * outputs * inputs), outputs, inputs, device="cuda", dtype=torch.bfloat16)
    x = torch.randn(rows, inputs, device="cuda", dtype=torch.bfloat16)
    weight = samebits.quantize(dense[0], form, *((GROUP, False) if form == "int4" else ()))
    require_close("samebits", samebits.linear(x, weight), torch.nn.functional.linear(x, weight.dequantize()))
    sets = input_sets(weight.nbytes)
    copies = [(weight.codes.clone(), weight.scales.clone()) for _ in range(sets)]
    peers = (int4_peers if form == "int4" else float8_peers)(x, outputs, sets) if load_vllm() is not None else {}
    return in_turns(
        ours_us=lambda: graph_us(lambda index: samebits.quantized_linear(x, *copies[index], outputs=outputs), sets),
        dense_us=lambda: graph_us(lambda index: samebits.linear(x, dense[index]), len(dense)),
        **peers,
    )


def main() -> None:
    benchmark = Benchmark(__doc__)
    benchmark.add_argument("--rows", nargs="+", type=int, default=[1, 8, 16, 32, 64, 128, 256, 512, 2048])
    arguments = benchmark.parse_args()
    cases = (
        Case({"format": form, "outputs": n, "inputs": k, "rows": rows}, partial(measure, form, n, k, rows))
        for form in WEIGHT_FORMATS
        for n, k in MODELS["Llama-3.1-8B"].matrices()
        for rows in arguments.rows
    )
    benchmark.run(cases, arguments, machine)


if __name__ == "__main__":
    main()
