"""mla_attention, on drawn calls."""

import torch

from attention_cases import FLOAT8
from drawing import drawn
from host_calls import run_on
from mla_cases import FORMATS, check_accuracy, columns_of, dense_case, formats_of, relaid, sparse_case
from support import assert_same_bits, ints


def draw_shape(draw):
    """The batch, and the arguments that dense and sparse cases share."""
    form, batch = draw.choice("format", *FORMATS), draw.integer("batch", 1, 3)
    columns = draw.choice("columns", *columns_of(form))
    heads = draw.size("heads", 2, 130)
    most_rows = min(160 // (heads * batch), 8 // batch)
    rows = draw.size("rows", 1, most_rows)
    if draw.flag("ragged"):
        rows = [rows] + [draw.size("rows", 0, most_rows) for _ in range(batch - 1)]
    return batch, {"dtype": draw.dtype(), "rows": rows, "heads": heads, "form": form, "columns": columns}


def with_shared_options(draw, case, by_position=True):
    q = case["q"]
    options = draw.options(
        sinks=lambda: torch.randn(q.shape[1]),
        q_scale=lambda: torch.rand(draw.choice("q scale", (1,), (len(q), q.shape[2]), q.shape[:-1])) + 0.5,
    )
    if by_position:
        options |= draw.options(causal=lambda: False, window=lambda: draw.size("window", 1, 700))
    return case.changed(**options, q=q.to(FLOAT8) if "q_scale" in options else q)


def check(draw, device, case, moved):
    """`moved` is the same call over another cache."""

    def run(arguments, **way):
        return run_on(device, "mla_attention", arguments | way)

    result = run(case.call())
    check_accuracy(case, result, device)

    kernel, schedule = draw.choice("kernel", None, "mma"), draw.choice("schedule", "whole", "split", "balanced")
    ways = [{"kernel": kernel, "schedule": schedule}, {"schedule": schedule}, {}]
    way = next(way for way in ways if case.plan(device, **way).supported)
    assert_same_bits(run(relaid(moved.call(), draw.layout), **way), result, f"in another layout, with {way}")

    sequence, heads = draw.integer("sequence", 0, len(case["seq_lens"]) - 1), draw.part("heads", case["q"].shape[1])
    alone, (batch, rows) = case.alone(sequence).part(heads=heads), case.rows_of(sequence)
    want = [part[batch, heads, rows] for part in result]
    if alone["q"].shape[2] and case.arguments.get("causal", True) and draw.flag("as a decode step"):
        row = draw.integer("row", 0, alone["q"].shape[2] - 1)
        alone, want = alone.decode_step(row), [part[:, :, row : row + 1] for part in want]
    assert_same_bits(run(alone.call()), want, "for some heads of one sequence")


@drawn(percent=10)
def test_dense(draw, device):
    batch, shape = draw_shape(draw)
    case = dense_case(lens=[draw.size("length", 0, 900 // batch) for _ in range(batch)], **shape)
    case = moved = with_shared_options(draw, case).changed(
        **draw.options(key_starts=lambda: ints([draw.integer("key start", -600, 100) for _ in range(batch)]))
    )
    if "key_starts" not in case.arguments and draw.flag("left padding"):
        moved = moved.left_padded(draw.size("padding", 1, 130))
    if draw.choice("paged", True, True, False):
        moved = moved.paged(draw.size("page size", 1, 130))
    if draw.flag("lengths without the rows"):
        rows = ints(shape["rows"])
        if (case["seq_lens"] >= rows).all():
            moved = moved.changed(seq_lens=moved["seq_lens"] - rows, lens_include_rows=False)
    check(draw, device, case, moved)


@drawn(percent=7)
def test_sparse(draw, device):
    batch, shape = draw_shape(draw)
    formats = formats_of(shape["columns"])
    extra = draw.options(extra=lambda: (draw.choice("extra format", *formats), draw.size("extra topk", 1, 150)))
    case = sparse_case(batch=batch, topk=draw.size("topk", 1, 400), **shape, **extra)
    lists = {prefix: case[f"{prefix}indices"] for prefix in ("", "extra_") if f"{prefix}indices" in case.arguments}
    if by_position := draw.flag("positions"):
        positions = {f"{prefix}index_positions": torch.randint(-3, 210, each.shape) for prefix, each in lists.items()}
        case = case.changed(**positions)
    for prefix, indices in lists.items():
        if counted := draw.choice("counts", None, (batch,), indices.shape[:2]):
            case = case.changed(**{f"{prefix}index_counts": torch.randint(indices.shape[2] + 1, counted)})
    case = with_shared_options(draw, case, by_position)
    padding = (0, draw.size("padding", 0, 300))
    names = [name for name in case.arguments if name.endswith(("indices", "index_positions"))]
    wider = {name: torch.nn.functional.pad(case[name], padding, value=-1) for name in names}
    check(draw, device, case, case.changed(**wider))
