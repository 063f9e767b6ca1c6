"""attention beside FlashAttention 3 and FlashInfer, on drawn calls. It ends with each band's mean and worst case."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import torch

from attention_drawn import PEERS, Inputs
from attention_peers import flash3_version, flashinfer_version
from drawn import AttentionCall, attention_calls, summary
from harness import Benchmark, Case, Row
from timing import machine


def describe(call: AttentionCall) -> Row:
    rows, keys = zip(*call.requests, strict=True)
    heads = f"{call.q_heads}/{call.kv_heads}x{call.head_dim}"
    sizes = {"sequences": len(rows), "rows": sum(rows), "keys": sum(keys), "longest": max(keys)}
    return {"band": call.band, "heads": heads, **sizes}


def as_two_calls(inputs: Inputs) -> Callable[[int], object]:
    """A mixed call's decode rows, and then its prompts."""
    decodes = sum(rows == 1 for rows, _ in inputs.call.requests)
    decode, prefill = inputs.ours(slice(decodes)), inputs.ours(slice(decodes, None))
    inputs.checked("samebits in two calls", lambda index: torch.cat([decode(index), prefill(index)]))
    return lambda index: (decode(index), prefill(index))


def measure(call: AttentionCall, peers: Sequence[str]) -> Row:
    inputs = Inputs(call)
    theirs = inputs.peers(peers)
    runs: dict[str, Callable[[int], object]] = {"ours": inputs.checked("samebits", inputs.ours()), **theirs}
    if call.band == "mixed":
        runs["two calls"] = as_two_calls(inputs)
    times = inputs.times(runs)

    row: dict[str, object] = {"ours_us": times["ours"]}
    for peer in peers:
        row[f"{peer}_us"] = min((times[form] for form in PEERS[peer] if form in theirs), default=None)
    if theirs:
        fastest = min(theirs, key=times.__getitem__)
        row |= {"ratio": times["ours"] / times[fastest], "fastest": fastest}
    if "two calls" in times:
        row |= {"two_calls_us": times["two calls"], "over_two_calls": times["ours"] / times["two calls"]}
    return row


def card_and_versions(peers: Sequence[str]) -> str:
    return machine(*sorted({flash3_version() if peer == "flash3" else flashinfer_version() for peer in peers}))


def main() -> None:
    benchmark = Benchmark(__doc__)
    benchmark.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    benchmark.add_setting("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    arguments = benchmark.parse_args()
    cases = (
        Case({"seed": seed, "call": place, **describe(call)}, partial(measure, call, arguments.peers))
        for seed in arguments.seeds
        for place, call in enumerate(attention_calls(seed))
    )
    bands = defaultdict(list)
    for row in benchmark.run(cases, arguments, partial(card_and_versions, arguments.peers)):
        for column, note in (("ratio", ""), ("over_two_calls", " over two calls")):
            if column in row:
                bands[f"seed {row['seed']}, {row['band']}{note}"].append(float(str(row[column])))
    for band, ratios in bands.items():
        print(f"# {band}: {summary(ratios)}")


if __name__ == "__main__":
    main()
