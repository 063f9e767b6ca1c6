"""select, sample, log_probs and top_tokens, on drawn calls."""

import torch

import samebits
from drawing import drawn
from host_calls import run_on, unwritten
from samebits import reference
from support import INF, NAN, assert_same_bits


def draw_logits(draw):
    """On Hopper, a wide row has more blocks the fewer rows there are."""
    width = draw.size("vocabulary", 1, 70_000)
    shape = (draw.size("rows", 1, min(150, 1_000_000 // width)), width)
    logits = torch.randint(-9, 3, shape).float() if draw.flag("ties") else 3 * torch.randn(shape)
    for value in draw.options(masked=lambda: -INF, nan=lambda: NAN, infinite=lambda: INF).values():
        logits[draw.rng.randrange(len(logits)), :: draw.rng.choice([1, 2, 100])] = value
    return logits.to(draw.dtype())


def check_some_rows(draw, device, op, outputs, by_row, shared):
    """Runs all the rows, and a few in another order and layout. Returns the few rows' inputs and their results."""

    def call(inputs):
        return {"out": outputs(len(inputs["logits"]))} | inputs | shared

    result = run_on(device, op, call(by_row))
    rows, width = by_row["logits"].shape
    some = torch.randperm(rows)[: draw.size("rows alone", 1, min(rows, 60_000 // width))]
    inputs, want = {name: tensor[some] for name, tensor in by_row.items()}, [part[some] for part in result]
    assert_same_bits(run_on(device, op, draw.layout(call(inputs))), want, "for some rows")
    return inputs | shared, want


@drawn(percent=2)
def test_select(draw, device):
    def outputs(rows):
        dtypes = (torch.float32, torch.float32, torch.int32, torch.int32, torch.bool)
        return samebits.RowPick(*(unwritten((rows,), dtype) for dtype in dtypes))

    inputs, pick = check_some_rows(draw, device, "select", outputs, {"logits": draw_logits(draw)}, {})
    assert_same_bits(pick, reference.select(**inputs))


@drawn(percent=6)
def test_sample(draw, device):
    logits = draw_logits(draw)
    rows, width = logits.shape
    by_row = {"seeds": torch.randint(-(2**63), 2**63 - 1, (rows,)), "positions": torch.randint(100_000, (rows,))}
    options = draw.options(
        temperature=lambda: (3 * torch.rand(rows) - 0.3).clamp(min=0),
        top_k=lambda: torch.randint(draw.size("largest top k", 1, 2 * width) + 1, (rows,)),
        top_p=lambda: (1.1 * (1 - torch.rand(rows))).clamp(max=1),
        min_p=lambda: torch.rand(rows) ** 4,
    )
    shared = {name: values[0].item() for name, values in options.items() if draw.flag(f"one {name}")}
    by_row |= {name: values for name, values in options.items() if name not in shared}
    shared |= draw.options(token_ids=lambda: torch.randperm(2 * width)[:width] - width // 8)
    inputs, tokens = check_some_rows(
        draw, device, "sample", lambda rows: unwritten((rows,), torch.int32), {"logits": logits} | by_row, shared
    )
    assert_same_bits(tokens, [reference.sample(**inputs)])


@drawn(percent=3)
def test_log_probs(draw, device):
    logits, listed = draw_logits(draw), (draw.size("ids", 1, 600),) if draw.flag("lists") else ()
    by_row = {"logits": logits, "ids": torch.randint(-1, logits.shape[1] + 1, (len(logits), *listed))}
    by_row |= draw.options(temperature=lambda: 3 * torch.rand(len(logits)) + 0.2)
    inputs, [got] = check_some_rows(draw, device, "log_probs", lambda rows: unwritten((rows, *listed)), by_row, {})
    exact = reference.log_probs(**inputs | {"logits": inputs["logits"].double()})
    torch.testing.assert_close(got.double(), exact, atol=5e-7, rtol=5e-7, equal_nan=True)


@drawn(percent=3)
def test_top_tokens(draw, device):
    logits, count = draw_logits(draw), draw.size("count", 1, 256)
    inputs, ids = check_some_rows(
        draw,
        device,
        "top_tokens",
        lambda rows: unwritten((rows, count), torch.int32),
        {"logits": logits},
        {"count": count},
    )
    assert_same_bits(ids, [reference.top_tokens(**inputs)])
