"""What the benchmarks of drawn attention and MLA calls share: their command line, columns and summary."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from attention_peers import flash3_version, flashinfer_version
from checked_inputs import Peers
from drawn import AttentionCall, summary
from harness import Benchmark, Case, Row
from timing import machine


def describe(call: AttentionCall) -> Row:
    rows, keys = zip(*call.requests, strict=True)
    heads = f"{call.q_heads}/{call.kv_heads}x{call.head_dim}"
    sizes = {"sequences": len(rows), "rows": sum(rows), "keys": sum(keys), "longest": max(keys)}
    return {"band": call.band, "heads": heads, **sizes}


def beside_peers(times: Mapping[str, float], peers: Peers, chosen: Sequence[str]) -> dict[str, object]:
    """The columns for the times of "ours" and of the peers' forms. A peer's time is that of its fastest form."""
    row: dict[str, object] = {"ours_us": times["ours"]}
    for peer in chosen:
        row[f"{peer}_us"] = min((times[form] for form in peers[peer] if form in times), default=None)
    if forms := [form for peer in chosen for form in peers[peer] if form in times]:
        fastest = min(forms, key=times.__getitem__)
        row |= {"ratio": times["ours"] / times[fastest], "fastest": fastest}
    return row


def card_and_versions(peers: Sequence[str]) -> str:
    return machine(*sorted({flash3_version() if peer == "flash3" else flashinfer_version() for peer in peers}))


def run(
    description: str | None,
    draw: Callable[[int], Iterable[AttentionCall]],
    measure: Callable[[AttentionCall, Sequence[str]], Row],
    peers: Peers,
) -> None:
    benchmark = Benchmark(description)
    benchmark.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    benchmark.add_setting("--peers", nargs="*", choices=peers, default=list(peers))
    arguments = benchmark.parse_args()
    cases = (
        Case({"seed": seed, "call": place, **describe(call)}, partial(measure, call, arguments.peers))
        for seed in arguments.seeds
        for place, call in enumerate(draw(seed))
    )
    bands = defaultdict(list)
    for row in benchmark.run(cases, arguments, partial(card_and_versions, arguments.peers)):
        for column, note in (("ratio", ""), ("over_two_calls", " over two calls")):
            if column in row:
                bands[f"seed {row['seed']}, {row['band']}{note}"].append(float(str(row[column])))
    for band, ratios in bands.items():
        print(f"# {band}: {summary(ratios)}")
