"""The CPU backend beside torch's best form of each call, and beside a plain read of the same bytes.

python bench/cpu.py kernels|model|isa|scaling [--output bench/results/cpu_NAME.csv]
"""

import argparse
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import torch

import cpu_cases
import samebits
from cpu_cases import Case
from timing import Row, report

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def interleaved_ms(calls: Mapping[str, Callable[[int], object]], seconds: float) -> dict[str, float]:
    """Each call's median. They take turns for 5 rounds or more, each with the next number to pick its inputs by."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    numbers, deadline = itertools.count(), time.perf_counter() + seconds
    for rounds in itertools.count():
        if rounds > 5 and time.perf_counter() > deadline:
            break
        for name, call in calls.items():
            start = time.perf_counter()
            call(next(numbers))
            times[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(values[1:]) for name, values in times.items()}


def beside_torch(case: Case, seconds: float) -> Row:
    case.check()
    times = interleaved_ms({"ours": case.ours, "read": case.read, **case.peers}, seconds)
    best = min(case.peers, key=times.__getitem__)
    return {
        "case": case.name, "ours_ms": times["ours"], "torch_ms": times[best], "torch_form": best,
        "read_ms": times["read"], "ratio": times["ours"] / times[best],
    }  # fmt: skip


def kernels(arguments: argparse.Namespace) -> Iterator[Row]:
    for case in cpu_cases.matching(cpu_cases.CASES, arguments.only):
        yield beside_torch(case, arguments.seconds)


def under_each_isa(case: Case) -> dict[str, Callable[[int], object]]:
    """Our call under each instruction set, up to the default."""
    default = samebits.cpu_isa()

    def call(isa: str, number: int) -> None:
        os.environ["SAMEBITS_CPU_ISA"] = isa
        case.ours(number)
        os.environ["SAMEBITS_CPU_ISA"] = default

    names = ["portable", "avx2", "avx512"]
    return {f"{isa}_ms": partial(call, isa) for isa in names[: names.index(default) + 1]}


def instruction_sets(arguments: argparse.Namespace) -> Iterator[Row]:
    for case in cpu_cases.matching(cpu_cases.MAIN_CASES, arguments.only):
        calls = under_each_isa(case)
        portable = interleaved_ms({"portable_ms": calls.pop("portable_ms")}, 0)
        yield {"case": case.name, **portable, **(interleaved_ms(calls, arguments.seconds) if calls else {})}


def scaling(arguments: argparse.Namespace) -> Iterator[Row]:
    """From 1 thread to 16, as far as there are cores. Where the default is AVX-512, AVX2 stands beside it."""
    counts = [count for count in (1, 2, 4, 8, 16) if count <= len(os.sched_getaffinity(0))]
    for case in cpu_cases.matching(cpu_cases.SCALING_CASES, arguments.only):
        case.check()
        form, peer = next(iter(case.peers.items()))
        calls = {"ours_ms": case.ours, "read_ms": case.read, "torch_ms": peer}
        if samebits.cpu_isa() == "avx512":
            calls["avx2_ms"] = under_each_isa(case)["avx2_ms"]
        for threads in counts:
            torch.set_num_threads(threads)
            times = interleaved_ms(calls, arguments.seconds / 25)
            if threads == 1:
                alone = times["ours_ms"]
            yield {
                "case": case.name,
                "threads": threads,
                "speedup": alone / times["ours_ms"],
                **times,
                "torch_form": form,
            }


def model(arguments: argparse.Namespace) -> Iterator[Row]:
    """One greedy step after 128 tokens, from the token going in to the next one coming out."""
    from transformers import AutoModelForCausalLM

    from samebits.decoder.passes import PassRunner, Segment

    prompt, calls = list(range(1000, 1128)), {}

    def add_calls(name: str, dtype: torch.dtype) -> None:
        theirs = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)
        decoder = samebits.Decoder.from_pretrained(arguments.model, "cpu", dtype)
        cache = theirs(torch.tensor([prompt])).past_key_values
        runner = PassRunner(decoder._model, 1, len(prompt) + 5, 5)
        runner.prefill([prompt])

        def their_step(_: int) -> int:
            token = int(theirs(torch.tensor([[7]]), past_key_values=cache).logits[0, -1].argmax())
            cache.crop(-1)
            return token

        def our_pass(rows: int) -> Callable[[int], object]:
            return lambda _: samebits.select(runner.run([Segment(len(prompt), [7] * rows, rows)])).first.tolist()

        weights = torch.ones(sum(parameter.nbytes for parameter in theirs.parameters()) // 4)
        calls[f"{name} transformers"], calls[f"{name} read"] = their_step, lambda _: weights.sum()
        calls[f"{name} step"], calls[f"{name} verify"] = our_pass(1), our_pass(5)

    dtypes = {"bfloat16": torch.bfloat16, "float32": torch.float32}
    for name, dtype in dtypes.items():
        add_calls(name, dtype)
    times = interleaved_ms(calls, 5 * arguments.seconds)
    their_best = min(times[f"{name} transformers"] for name in dtypes)
    for name in dtypes:
        row = {f"{part}_ms": times[f"{name} {part}"] for part in ("step", "transformers", "read", "verify")}
        ratios = {"ratio": row["step_ms"] / their_best, "verify_ratio": row["verify_ms"] / row["step_ms"]}
        yield {"dtype": name, **row, **ratios}


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    return f"{facts.get('model name')} (family {facts.get('cpu family')} model {facts.get('model')})"


def main() -> None:
    modes = {"kernels": kernels, "model": model, "isa": instruction_sets, "scaling": scaling}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("--only", default="", help="a regular expression for the cases to run")
    parser.add_argument("--seconds", type=float, default=2.0, help="about how long to time each case")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--output", type=Path, help="a CSV file to write")
    arguments = parser.parse_args()
    machine = f"{processor()}; {samebits.cpu_isa()}; {torch.get_num_threads()} threads"
    with torch.inference_mode():
        report(modes[arguments.mode](arguments), arguments.output, device=machine)


if __name__ == "__main__":
    main()
