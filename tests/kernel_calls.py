"""Small calls, made on the CPU, that between them launch every instance of every CUDA kernel on an H100.

`CALLS` maps a name to a function of the device that makes the call. A schedule or kernel that the device lacks is left
to the planner. contracts/test_kernel_coverage.py says when a new kernel needs an entry here.
"""

import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

import samebits
from attention_cases import FLOAT8, random_case, random_parents
from head_support import FORMS, integer_head
from host_calls import unwritten
from mla_cases import FORMATS, dense_case, empty_cache, sparse_case
from support import ints, misaligned

HALVES = {"float16": torch.float16, "bfloat16": torch.bfloat16}
DTYPES = HALVES | {"float32": torch.float32}
CALLS = {}


@dataclass(frozen=True)
class Call:
    """An argument's first axis goes by sequence, unless it has one entry or is named in `across_sequences`."""

    op: str
    arguments: dict
    of_even_sequences: Callable = lambda result: result[::2]
    across_sequences: tuple[str, ...] = ("row_offsets",)


def add(name, make, *arguments, **options):
    CALLS[name.replace(" ", "-")] = partial(make, *arguments, **options)


def planned(op, case, plan, way):
    arguments = case.call() | way
    if plan.workspace_bytes:
        arguments["workspace"] = torch.full((plan.workspace_bytes,), 0xFF, dtype=torch.uint8)
    if "row_offsets" not in arguments:
        return Call(op, arguments)
    counts = arguments["row_offsets"].diff()
    even = torch.arange(len(counts)).repeat_interleave(counts) % 2 == 0
    return Call(op, arguments, lambda result: result[:, :, even])


def attention(dtype, head_dim, rows, schedule, device, float8=None, kind="contiguous", page_size=16):
    """Three query heads share each KV head, so `rows` picks the row tile."""
    options = {"lanes": 3, "key_starts": ints([0, 3, -70, 1]), "sinks": torch.randn(6)}
    counts = [rows + 1, rows, rows - 1, rows] if "ragged" in kind else [rows] * 4
    if "tree" in kind:
        trees = [random_parents(random.Random(sequence), count) for sequence, count in enumerate(counts)]
        options["parents"] = ints([list(itertools.chain(*trees))] if "ragged" in kind else trees)
    if "window" in kind:
        options |= {"window": 100, "softcap": 5.0, "alibi_slopes": torch.rand(6) / 50}
    case = random_case(
        dtype, [270, 70, 66, 2], counts if "ragged" in kind else rows, (6, 2), head_dim, float8, **options
    )
    case = case.paged(page_size) if "paged" in kind else case
    way = {"schedule": schedule if case.plan(schedule, device).supported else None}
    return planned("attention", case, case.plan(way["schedule"], device), way)


def add_attention():
    # Cycles of different lengths, so that they meet in many combinations.
    schedules, scales = (
        itertools.cycle(["split", "balanced", "whole", "balanced"]),
        itertools.cycle(["token", "head", "token"]),
    )
    kinds = ["paged", "tree", "ragged paged", "window", "ragged tree", "paged tree window", "contiguous"]
    kinds, page_sizes = itertools.cycle(kinds), itertools.cycle([16, 64, 7])
    short_by = itertools.cycle([0, 0, 16, 0, 19])
    for (name, dtype), stored, bucket in itertools.product(DTYPES.items(), ("plain", "float8"), (64, 128, 256, 512)):
        largest = 8 if name == "float32" or bucket > 256 else 16 if bucket > 128 else 32
        for tile, rows in ((8, 2), (16, 5), (32, 12)):
            if tile <= largest:
                schedule, kind = next(schedules), next(kinds)
                add(
                    f"attention-{name}-{stored}-{bucket}-{tile}-{schedule}-{kind}", attention, dtype,
                    bucket - next(short_by), rows, schedule, float8=next(scales) if stored == "float8" else None,
                    kind=kind, page_size=next(page_sizes),
                )  # fmt: skip
    for name, dtype in DTYPES.items():
        add(f"attention-{name}-narrow-fold", attention, dtype, 64, 2, "split")
        add(f"attention-{name}-wide-fold", attention, dtype, 128, 8, "split")
    for (name, dtype), (head_dim, kind) in itertools.product(HALVES.items(), ((64, "ragged paged"), (128, "window"))):
        add(f"attention-{name}-{head_dim}-prefill", attention, dtype, head_dim, 45, "prefill", kind=kind)


def mla(dtype, columns, kernel, schedule, kind, form, device):
    rows = [2, 1, 0, 2] if "ragged" in kind else 2
    shape = {"rows": rows, "heads": 20 if "sparse" in kind else 36, "form": form, "columns": columns, "lanes": 2}
    if "wide" in kind:  # enough lanes keep the row tile large, and 20 make more items than there are blocks
        shape |= {"heads": 64, "lanes": 5 if schedule == "split" else 20}
    if "sparse" in kind:
        case = sparse_case(dtype, 4, 140, extra=("plain", 20), **shape)
        positions = torch.randint(-3, 210, case["indices"].shape)
        case = case.changed(index_positions=positions, index_counts=ints([140, 64, 135, 0]))
        case = case.changed(extra_index_counts=ints([20, 1, 0, 7]), extra_index_positions=positions[..., :20])
    else:
        case = dense_case(dtype, [330, 70, 66, 1], key_starts=ints([0, 3, -230, 0]), **shape)
        case = case.paged(7 if "ragged" in kind else 64) if "paged" in kind else case
    ways = [{"kernel": kernel, "schedule": schedule}, {"schedule": schedule}, {}]
    way = next(way for way in ways if case.plan(device, **way).supported)
    return planned("mla_attention", case, case.plan(device, **way), way)


def add_mla():
    kinds = itertools.cycle(["paged", "sparse", "ragged paged", "contiguous", "ragged sparse"])
    forms = {512: itertools.cycle(["plain", *FORMATS[::-1], "plain"]), 256: itertools.cycle(FORMATS[:4])}
    products = [(kernel, *dtype) for kernel in ("mma", "wgmma") for dtype in HALVES.items()]
    for (kernel, name, dtype), values in itertools.product([*products, (None, "float32", torch.float32)], (512, 256)):
        for schedule in ("whole", "split", "balanced") if kernel else ("whole", "whole"):
            kind, form = next(kinds), next(forms[values])
            label = f"mla_attention-{name}-{values}-{kernel or 'fma'}-{schedule}-{kind}-{form}"
            add(label, mla, dtype, (values, 64), kernel, schedule, kind, form)
    for kernel, schedule in itertools.product(("mma", "wgmma"), ("whole", "split", "balanced")):
        add(f"mla_attention-{kernel}-{schedule}-wide", mla, torch.bfloat16, (512, 0), kernel, schedule, "wide", "plain")


def linear(dtype, rows, outputs, inputs, device, layout=None):
    x = torch.randn(rows, inputs).to(dtype)
    if layout == "large":  # overlapping rows, so that 56 MB of weights take little memory
        weight = torch.randn(8 * outputs + inputs).to(dtype).as_strided((outputs, inputs), (8, 1))
    else:
        weight = torch.randn(outputs, inputs).to(dtype)
    if layout in ("misaligned", "large"):
        x = misaligned(x)
    if layout == "batched":  # two strides are beyond the Hopper kernel's tensor copies
        x = x.view(2, -1, inputs).transpose(0, 1)
    arguments = {"x": x, "weight": weight, "bias": torch.randn(outputs).to(dtype), "constant_weight": rows % 2 == 1}
    if rows == 2:  # large enough to be fetched ahead
        arguments["next_weight"] = torch.randn(8 * 4000 + 4096).to(dtype).as_strided((4000, 4096), (8, 1))
    return Call("linear", {"out": unwritten((*x.shape[:-1], outputs), dtype)} | arguments)


def add_linear():
    few_rows = [
        (3, 41, 2056, "misaligned"),
        (13, 41, 1027, None),
        (2, 41, 7240, None),
        (13, 8501, 72, None),
        (1, 1793, 16384, "large"),
        (9, 1793, 16384, "large"),
    ]
    many_rows = [(20, 8443, 72, "misaligned"), (20, 8443, 200, "batched"), (70, 16891, 72, "batched")]
    tile_widths = [(70, outputs, 72, None) for outputs in (1101, 3201, 4301, 8501)]
    wgmma = [(20, 41, 2056, None), *tile_widths, (200, 2101, 72, None), (20, 25401, 8, None)]
    for (name, dtype), (*sizes, layout) in itertools.product(HALVES.items(), few_rows + many_rows + wgmma):
        add(f"linear-{name}-{'x'.join(map(str, sizes))}-{layout or 'plain'}", linear, dtype, *sizes, layout=layout)
    for rows in (2, 19):
        add(f"linear-float32-{rows}", linear, torch.float32, rows, 41, 1027)


def candidate_head(*sizes, device, one_row_of_up=False):
    head = integer_head(*sizes)
    if one_row_of_up:  # beyond tensor copies
        head = replace(head, up=head.up[:1].expand_as(head.up))
    workspace = torch.full((head.plan(device).workspace_bytes,), 0xFF, dtype=torch.uint8)
    return Call("candidate_head", head.call() | {"workspace": workspace})


def add_candidate_head():
    for (name, dtype), form, rows in itertools.product(HALVES.items(), FORMS, (3, 12, 20, 35)):
        add(f"candidate_head-{name}-{form or 'plain'}-{rows}", candidate_head, rows, 520, 301, 80, 20, dtype, form)
    add("candidate_head-pilot-no-projection", candidate_head, 3, 16, 17_500, None, 20)
    add("candidate_head-pilot-two-passes", candidate_head, 66, 24, 17_500, 16, 4, torch.bfloat16, "int8")
    add("candidate_head-one-row-of-up", candidate_head, 3, 96, 301, 80, 256, one_row_of_up=True)


def placement(kind):
    """Even sequences own the even pages."""
    table = {"block_table": torch.arange(12).view(3, 4).T.int()}
    if kind == "slots":
        return {"slots": 8 * torch.arange(4)[:, None] + ints([5, 0, 7])}
    if kind == "ragged":
        return {"positions": ints([6, 0, 21, 3]), "row_offsets": ints([0, 4, 7, 10, 12])} | table
    return {"positions": ints([6, 0, 21, 3])} | table


def kv_cache(dtype, float8):
    cache = {name: torch.randn(12, 2, 8, 46).to(FLOAT8 if float8 else dtype) for name in ("k_cache", "v_cache")}
    return cache | ({"k_scale": torch.rand(12, 2, 8), "v_scale": torch.rand(12, 2, 8)} if float8 else {})


def cache_write(op, dtype, kind, device):
    batch, rows = (1, 12) if kind == "ragged" else (4, 3)
    where, (q, k, v) = placement(kind), torch.randn(3, batch, 2, rows, 46).to(dtype)
    if op == "kv_write":
        return Call(op, kv_cache(dtype, kind != "paged") | {"k": k, "v": v} | where)
    if op == "kv_accept":
        path = {"starts": where.pop("positions"), "path": ints([[0, 2, 5], [1, 2, -1]] * 2)}
        return Call(op, kv_cache(dtype, dtype == torch.float16) | path | where)
    if op == "mla_write":
        content, rotary = torch.randn(batch, rows, 576).to(dtype).split(512, -1)
        form = {"paged": "656 bytes", "slots": "token scales", "ragged": "plain"}[kind]
        return Call(op, empty_cache(form, dtype, 12, 8) | {"content": content, "rotary": rotary} | where)
    turn = {"positions": ints([6, 0, 21, 3]), "inv_freq": torch.rand(20), "k_weight": torch.randn(46).to(dtype)}
    return Call(op, {"out": unwritten(q.shape, dtype), **kv_cache(dtype, False), "q": q, "k": k, "v": v} | turn | where)


def row_op(op, dtype, width, device):
    def rows():
        return torch.randn(4, width).to(dtype)

    def heads():
        return torch.randn(4, 3, 2, 46).to(dtype)

    out, weight = unwritten((4, width), dtype), torch.randn(width).to(dtype)
    pick = (torch.float32, torch.float32, torch.int32, torch.int32, torch.bool)
    makers = {
        "embed": lambda: {"out": out, "table": rows(), "ids": ints([3, 0, 1, 1])},
        "rmsnorm": lambda: {"out": out, "x": rows(), "weight": weight},
        "add_rmsnorm": lambda: {"out": out, "residual": rows(), "x": rows(), "weight": weight},
        "gated_silu": lambda: {"out": out, "gate": rows(), "up": rows()},
        "rope": lambda: {
            "out": heads().to("meta"), "x": heads(), "positions": ints([0, 5, 99, 7]), "inv_freq": torch.rand(20),
        },
        "merge_attention": lambda: {
            "out": heads().to("meta"), "lse": unwritten((4, 3, 2)), "outs": [heads(), heads()],
            "lses": [torch.randn(4, 3, 2), torch.randn(4, 3, 2)],
        },
        "select": lambda: {"out": samebits.RowPick(*(unwritten((4,), each) for each in pick)), "logits": rows()},
        "log_probs": lambda: {
            "out": unwritten((4, 5)), "logits": rows(), "ids": torch.randint(width, (4, 5)),
            "temperature": torch.rand(4) + 0.5,
        },
        "sample": lambda: {
            "out": unwritten((4,), torch.int32), "logits": rows(), "seeds": torch.arange(4), "positions": ints([7] * 4),
            "temperature": torch.rand(4) + 0.5, "top_k": ints([40, 5, 0, 900]), "top_p": torch.full((4,), 0.3),
        } | ({"token_ids": torch.rand(4, width).argsort()} if width < 2000 else {}),
    }  # fmt: skip
    return Call(op, makers[op]())


def round_op(op, device):
    def outputs(**shapes):
        return {name: unwritten(shape, torch.int32) for name, shape in shapes.items()}

    texts = {"texts": torch.randint(4, (4, 30)).int(), "lengths": ints([20, 1, 28, 9]), "limits": ints([30, 9, 30, 0])}
    if op == "look_up":
        return Call(op, outputs(drafts=(4, 3)) | texts)
    if op == "pack":
        arguments = outputs(rows=(4, 17), row_offsets=(5,), seq_lens=(4,)) | texts
        arguments |= {"row_seeds": unwritten((17,), torch.int64), "seeds": torch.arange(4)}
        arguments |= {"drafts": torch.randint(-1, 4, (4, 3)).int()}
        return Call(op, arguments, across_sequences=tuple(arguments))
    rows = {"tokens": ints([1] * 9), "picks": ints([1] * 8 + [2]), "row_offsets": ints([0, 4, 7, 9, 9])}
    return Call(
        op, outputs(counts=(4,)) | texts | rows | {"is_end": torch.arange(4) == 2}, across_sequences=tuple(rows)
    )


def add_small_ops():
    writes = itertools.product(("kv_write", "mla_write"), ("paged", "slots", "ragged"))
    writes = [*writes, ("rope_kv_write", "paged"), ("rope_kv_write", "slots"), ("kv_accept", "paged")]
    widths = dict.fromkeys(("embed", "rmsnorm", "add_rmsnorm", "gated_silu", "rope", "merge_attention"), (1027,))
    widths |= dict.fromkeys(("select", "log_probs", "sample"), (1027, 9003))  # on Hopper, the wider takes a cluster
    for name, dtype in DTYPES.items():
        for op, kind in writes:
            add(f"{op}-{name}-{kind}", cache_write, op, dtype, kind)
        for op in widths:
            for width in widths[op]:
                add(f"{op}-{name}-{width}", row_op, op, dtype, width)
    for op in ("look_up", "pack", "accept"):
        add(op, round_op, op)


for family in (add_attention, add_mla, add_linear, add_candidate_head, add_small_ops):
    family()
