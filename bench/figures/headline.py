"""The README's figures: every measured shape of each kind of call, as a table and as a chart."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from drawn import ATTENTION_BANDS, LINEAR_BANDS, MLA_BANDS
from figures.results import ATTENTION_PEERS, Row, load

# Each has about the same contrast on a white page as on a dark one.
INK, FASTER, SLOWER = "#7a828c", "#2f81f7", "#db6d28"


class Group(NamedTuple):
    call: str
    peer: str
    ratios: list[float]
    card: str


def groups() -> list[Group]:
    attention, linear, head, decoder = map(load, ("attention", "linear", "candidate_head", "generate"))
    mla, mla_shapes = load("mla"), load("mla_shapes")

    def group(call: str, peer: str, rows: list[Row]) -> Group:
        return Group(call, peer, [float(row["ratio"]) for row in rows if row["ratio"]], rows[0]["card"] if rows else "")

    def up_to(form: str, rows: int) -> list[Row]:
        return [row for row in load("quantized").where(format=form) if int(row["rows"]) <= rows]

    def listed(call: str, *cases: str) -> Group:
        rows = load("attention_shapes").where(case=cases)
        *others, last = (peer for peer, column in ATTENTION_PEERS.items() if any(row[column] for row in rows))
        fastest = "fastest" if len(others) > 1 else "faster"
        return group(call, f"The {fastest} of {', '.join(others)} and {last}" if others else last, rows)

    drawn_peers = "The faster of FlashAttention 3 and FlashInfer, on drawn calls"
    every = [
        *(group(f"attention, {band} calls", drawn_peers, attention.where(band=band)) for band in ATTENTION_BANDS),
        listed("attention, 1 row", "decode", "heads", "few heads"),
        listed("attention, 8 rows", "verify"),
        listed("attention, prefill", "prefill"),
        *(
            group(f"linear, {low} to {high:,} rows", "cuBLAS, on drawn calls", linear.where(band=band))
            for band, (low, high) in LINEAR_BANDS.items()
        ),
        group("int4 linear, to 256 rows", "The faster of Marlin and Machete", up_to("int4", 256)),
        group("float8 linear, to 16 rows", "CUTLASS", up_to("float8", 16)),
        *(group(f"MLA, {band}", "FlashInfer, on drawn calls", mla.where(band=band)) for band in MLA_BANDS),
        group("MLA, dense", "FlashInfer", mla_shapes.where(case=("dense", "ragged"))),
        group("MLA, sparse", "FlashMLA, in another run", mla_shapes.where(case="sparse")),
        group("candidate head", "The same stages as torch ops", head.rows),
        group("decode step, batch 1", "Compiled torch", decoder.where(case="step, batch 1")),
        group("decode step, batch 64", "Compiled torch", decoder.where(case="step, batch 64")),
    ]
    return [each for each in every if each.ratios]


def chart_stamp() -> str:
    """Stands in the chart's metadata, so that a stale chart can be told without drawing it."""
    points = [(group.call, [f"{ratio:.4f}" for ratio in group.ratios]) for group in groups()]
    return "results " + hashlib.sha256(repr(points).encode()).hexdigest()[:16]


def draw_chart(path: Path) -> None:
    """One dot for each shape, on a logarithmic axis. The format is that of the path's suffix."""
    import matplotlib
    from matplotlib.figure import Figure

    rows = groups()
    points = [(ratio, place) for place, group in enumerate(rows) for ratio in group.ratios]
    low, high = min(0.5, *(x for x, _ in points)) / 1.15, max(2, *(x for x, _ in points)) * 1.15
    style = {"svg.fonttype": "none", "svg.hashsalt": "samebits", "font.size": 10}
    fonts = {"font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"]}
    with matplotlib.rc_context(style | fonts):
        figure = Figure(figsize=(7.5, 0.9 + 0.25 * len(rows)))
        axes = figure.add_axes((0.27, 0.13, 0.72, 0.8), xscale="log", xlim=(low, high), ylim=(len(rows) - 0.4, -0.6))
        axes.axvline(1, color=INK, linewidth=1)
        for wins, colour, label, side in ((True, FASTER, "faster  ", "right"), (False, SLOWER, "  slower", "left")):
            chosen = [point for point in points if (point[0] < 1) == wins]
            axes.plot([x for x, _ in chosen], [y for _, y in chosen], "o", color=colour, markeredgewidth=0, alpha=0.75)
            axes.text(1, -0.8, label, color=colour, horizontalalignment=side, fontweight="bold")
        ticks = [tick for tick in (0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 1, 1.5, 2, 3, 5, 10) if low < tick < high]
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.set_yticks(range(len(rows)), [group.call for group in rows])
        axes.set_xlabel("samebits' time over the fastest peer's; one dot for each shape", color=INK)
        axes.minorticks_off()
        axes.tick_params(length=0, labelcolor=INK)
        axes.grid(color=INK, alpha=0.2, linewidth=0.6)
        axes.spines[:].set_visible(False)
        metadata = {"Date": None, "Creator": None, "Description": chart_stamp()}
        figure.savefig(path, transparent=True, metadata=metadata if path.suffix == ".svg" else None)
