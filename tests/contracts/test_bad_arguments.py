"""Every argument in schemas.txt, spoiled in every way that the host can see. test_refusals.py holds the messages."""

import re

import pytest
import torch

import samebits
from op_calls import OP_NAMES, halves
from support import INF, NAN, assert_same_bits, ints

FLOAT8 = torch.float8_e4m3fn


def float8(*shape):
    return torch.randn(shape).to(FLOAT8)


def workspace():
    return torch.zeros(1 << 18, dtype=torch.uint8)


def table():
    return ints([[0, 1], [2, 3]])


def paged_cache():
    scales = {"k_scale": torch.ones(4, 2, 8), "v_scale": torch.ones(4, 2, 8)}
    return {"k_cache": float8(4, 2, 8, 16), "v_cache": float8(4, 2, 8, 16), **scales, "block_table": table()}


def latent_cache(*names):
    return dict(zip(names, (float8(4, 8, 512), torch.ones(4, 8), halves(4, 8, 64)), strict=True))


def picks(prefix=""):
    named = {"indices": ints([[[0, 9]] * 3]), "index_counts": ints([1, 2]), "index_positions": ints([[[0, 1]] * 3])}
    return {prefix + name: tensor for name, tensor in named.items()}


def ragged():
    return {"row_offsets": ints([0, 1, 3])}


def new_tokens():
    return {**paged_cache(), **ragged(), "k": halves(1, 2, 3, 16), "v": halves(1, 2, 3, 16)}


def new_latents():
    cache = {**latent_cache("kv_cache", "kv_scale", "rope_cache"), "block_table": table()}
    return {**cache, **ragged(), "content": halves(1, 3, 512), "rotary": halves(1, 3, 64)}


def queries(key_dim, value_dim):
    results = {"out": halves(1, 4, 3, value_dim), "lse": torch.ones(1, 4, 3), "workspace": workspace()}
    options = {"sinks": halves(4), "lanes": 2}  # few lanes need little workspace
    return {"q": halves(1, 4, 3, key_dim), "seq_lens": ints([9, 5]), **ragged(), **options, **results}


def mla():
    rows = {**queries(576, 512), "q": float8(1, 4, 3, 576), "q_scale": torch.ones(1, 3), "scale": 0.04}
    return rows | latent_cache("kv_cache", "kv_scale", "rope_cache")


def norm():
    return {"out": halves(3, 16), "x": halves(3, 16), "weight": halves(16), "eps": 1e-6}


def rotation():
    return {"out": halves(1, 4, 3, 16), "positions": ints([[0, 4, 5]]), "inv_freq": torch.rand(8)}


# Good calls in the ops' own names, which between them pass every tensor of every schema.
GOOD = {
    "add_rmsnorm": lambda: [norm() | {"residual": halves(3, 16)}],
    "attention": lambda: [
        queries(16, 16) | paged_cache()
        | {"alibi_slopes": torch.ones(4), "key_starts": ints([1, 0]), "parents": ints([[-1, -1, 0]])}
    ],
    "candidate_head": lambda: [{
        "ids": ints([[0] * 8] * 3), "log_probs": torch.ones(3, 8), "hidden": halves(3, 64), "down": halves(32, 64),
        "up": torch.ones(50, 32, dtype=torch.int8), "lm_head": halves(50, 64), "up_scale": halves(50),
        "workspace": workspace(),
    }],
    "embed": lambda: [{"out": halves(3, 16), "table": halves(5, 16), "ids": ints([1, 2, 3])}],
    "gated_silu": lambda: [{"out": halves(3, 16), "gate": halves(3, 16), "up": halves(3, 16)}],
    "kv_accept": lambda: [paged_cache() | {"starts": ints([0, 4]), "path": ints([[0, 2], [1, -1]])}],
    "kv_write": lambda: [new_tokens() | {"positions": ints([0, 4])}, new_tokens() | {"slots": ints([[0, 9, 10]])}],
    "linear": lambda: [
        {"out": halves(3, 5), "x": halves(3, 16), "weight": halves(5, 16), "bias": halves(5)}
        | {"next_weight": halves(7, 8)}
    ],
    "log_probs": lambda: [
        {"out": torch.ones(2, 3), "logits": halves(2, 9), "ids": ints([[1] * 3] * 2), "row_temperature": torch.ones(2)}
    ],
    "merge_attention": lambda: [{
        "out": halves(2, 4, 3, 16), "lse": torch.ones(2, 4, 3), "outs": list(halves(2, 2, 4, 3, 16)),
        "lses": list(torch.ones(2, 2, 4, 3)),
    }],
    "mla_attention": lambda: [
        mla() | {"block_table": table(), "key_starts": ints([1, 0])},
        mla() | picks() | picks("extra_") | latent_cache("extra_cache", "extra_scale", "extra_rope_cache"),
    ],
    "mla_write": lambda: [new_latents() | {"positions": ints([0, 4])}, new_latents() | {"slots": ints([[0, 9, 10]])}],
    "rmsnorm": lambda: [norm()],
    "rope": lambda: [rotation() | {"x": halves(1, 4, 3, 16)}],
    "rope_kv_write": lambda: [
        new_tokens() | rotation()
        | {"q": halves(1, 4, 3, 16), "slots": ints([[0, 9, 10]]), "q_weight": halves(16), "k_weight": halves(16)}
    ],
    "sample": lambda: [{
        "out": ints([7, 7]), "logits": halves(2, 9), "seeds": ints([1, 2]), "positions": ints([0, 4]),
        "token_ids": torch.arange(9), "row_top_k": ints([0, 3]),
        **{f"row_{name}": torch.ones(2) for name in ("temperature", "top_p", "min_p")},
    }],
    "select": lambda: [{
        "max": torch.ones(2), "second": torch.ones(2), "first": ints([7, 7]), "last": ints([7, 7]),
        "nan": torch.ones(2, dtype=torch.bool), "logits": halves(2, 9),
    }],
}  # fmt: skip

BAD_OPTIONS = {
    "attention_factor": [NAN, INF, 1e300], "eps": [-1.0, NAN, INF, 1e300], "kernel_name": ["fast", ""],
    "lanes": [0, -1, 257, 1 << 40], "min_p": [-0.5, 2.0, NAN], "scale": [NAN, INF, 1e300], "schedule": ["fast", ""],
    "softcap": [0.0, -1.0, NAN, INF], "temperature": [-1.0, NAN, INF], "top_k": [-1], "top_p": [0.0, 1.5, NAN],
    "weight_offset": [NAN, INF, 1e300], "window": [0, -1], "window_right": [-1],
}  # fmt: skip


def schema(op):
    return {argument.name: argument for argument in getattr(torch.ops.samebits, op).default._schema.arguments}


def is_written(op, name):
    alias = schema(op)[name].alias_info
    return alias is not None and alias.is_write


def wrapper_name(name):
    return "kernel" if name == "kernel_name" else name if "row_offsets" in name else name.removeprefix("row_")


def through_op(op, arguments):
    getattr(torch.ops.samebits, op)(**arguments)


def through_wrapper(op, arguments):
    arguments = {wrapper_name(name): value for name, value in arguments.items()}
    if op == "select":
        arguments["out"] = samebits.RowPick(*map(arguments.pop, samebits.RowPick._fields))
    if op == "candidate_head":
        arguments |= {"out": (arguments.pop("ids"), arguments.pop("log_probs")), "num_candidates": 8}
    getattr(samebits, op)(**arguments)


def tensors_in(arguments):
    values = [part for value in arguments.values() for part in (value if isinstance(value, list) else [value])]
    return [value for value in values if isinstance(value, torch.Tensor)]


def spoil(good, name, change):
    """Of a list, the last part."""
    value = good[name]
    return good | {name: [*value[:-1], change(value[-1])] if isinstance(value, list) else change(value)}


def assert_refused(op, arguments, name, routes=(through_op, through_wrapper)):
    tensors = [tensor.detach() for tensor in tensors_in(arguments)]
    before = [tensor.clone() for tensor in tensors]
    for route in routes:
        with pytest.raises(RuntimeError, match=rf"^{op}: (.*\W)?{re.escape(wrapper_name(name))}\b"):
            route(op, arguments)
    assert_same_bits(tensors, before, f"after a bad {name}")


def tensor_arguments(op):
    """Each good call with each of its tensors' names. Afterwards the call still gives the bits that it gave before."""
    for good in GOOD[op]():
        first, last = ({name: copy_of(value) for name, value in good.items()} for _ in range(2))
        through_op(op, first)
        yield from ((good, name) for name, value in good.items() if isinstance(value, torch.Tensor | list))
        through_wrapper(op, last)
        assert_same_bits(*(tensors_in(each | {"workspace": None}) for each in (first, last)))


def copy_of(value):
    if isinstance(value, list):
        return list(map(copy_of, value))
    return value.clone() if isinstance(value, torch.Tensor) else value


def blank(like, shape=None, dtype=None, device=None):
    """Zeros, made as bytes because torch cannot fill every dtype."""
    shape, dtype = like.shape if shape is None else torch.Size(shape), dtype or like.dtype
    return torch.zeros(shape.numel() * dtype.itemsize, dtype=torch.uint8, device=device).view(dtype).view(shape)


def test_the_tables_cover_every_argument_of_every_op():
    assert sorted(GOOD) == OP_NAMES
    for op in OP_NAMES:
        covered = {name for good in GOOD[op]() for name in good} | set(BAD_OPTIONS)
        assert {name for name, argument in schema(op).items() if str(argument.type) != "bool"} <= covered, op


SPOILERS = {
    "float64": lambda tensor: blank(tensor, dtype=torch.float64),
    "int16": lambda tensor: blank(tensor, dtype=torch.int16),
    "one more dimension": lambda tensor: blank(tensor, (5, *tensor.shape)),
    "no dimensions": lambda tensor: blank(tensor, ()),
}
# These take any number of dimensions, so the error names the next argument, whose shape then disagrees with theirs.
ANY_RANK = {("embed", "ids"), ("linear", "x"), ("rmsnorm", "x"), ("add_rmsnorm", "x"), ("gated_silu", "gate")}


@pytest.mark.parametrize("op", OP_NAMES)
@pytest.mark.parametrize("spoiler", SPOILERS)
def test_a_tensor_of_the_wrong_kind(device, op, spoiler):
    for good, name in tensor_arguments(op):
        if spoiler == "no dimensions" and name.endswith("scale") and name != "up_scale":
            continue  # one element is a scale for all
        any_rank = "dimension" in spoiler and ((op, name) in ANY_RANK or name == "logits")
        assert_refused(op, spoil(good, name, SPOILERS[spoiler]), "needs" if any_rank else name)


@pytest.mark.parametrize("op", OP_NAMES)
@pytest.mark.parametrize("rank", [9, 60])
def test_too_many_dimensions(device, op, rank):
    for good, name in tensor_arguments(op):
        spoiled = spoil(good, name, lambda tensor: tensor[(None,) * (rank - tensor.ndim)])
        assert_refused(op, spoiled, f"{name} needs at most 8 dimensions, got {rank}", [through_op])


@pytest.mark.parametrize("op", OP_NAMES)
def test_a_last_stride_of_2_is_refused_by_name_or_changes_no_bit(device, op):
    """Rows of data need stride 1. Indices, scales and other entries for each row may have any."""

    def spread(tensor):
        return blank(tensor, (*tensor.shape, 2))[..., 0].copy_(tensor)

    for good, name in tensor_arguments(op):
        wanted, got = ({key: copy_of(value) for key, value in good.items()} for _ in range(2))
        got = spoil(got, name, spread)
        through_op(op, wanted)
        try:
            through_op(op, got)
        except RuntimeError:
            assert_refused(op, got, f"{name} needs stride 1")
        else:
            assert_same_bits(*(tensors_in(each | {"workspace": None}) for each in (got, wanted)), name)


@pytest.mark.parametrize("op", OP_NAMES)
def test_an_output_that_overlaps(device, op):
    """Itself, and then each other tensor. The overlap is partial, which no op that works in place allows."""
    for good, name in tensor_arguments(op):
        if not is_written(op, name):
            continue
        assert_refused(op, spoil(good, name, lambda t: t.as_strided(t.shape, [0] * t.ndim)), name)
        for other in good.keys() - {name, *BAD_OPTIONS}:
            shared = torch.zeros(1 << 19 if "workspace" in (name, other) else 1 << 15, dtype=torch.uint8)

            def within(tensor, start, shared=shared):
                return shared[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)

            smaller, larger = sorted((name, other), key=lambda each: tensors_in({each: good[each]})[-1].nbytes)
            start = 16 if tensors_in({larger: good[larger]})[-1].nbytes > 16 else 0
            arguments = spoil(spoil(good, larger, lambda t: within(t, 0)), smaller, lambda t, at=start: within(t, at))
            assert_refused(op, arguments, other, [through_op])


@pytest.mark.parametrize("op", OP_NAMES)
def test_a_tensor_on_another_device(cuda, op):
    for good, name in tensor_arguments(op):
        assert_refused(op, spoil(good, name, lambda tensor: tensor.cpu()), name)


@pytest.mark.parametrize("op", OP_NAMES)
def test_a_tensor_that_requires_gradients(op):
    for good, name in tensor_arguments(op):
        if tensors_in({name: good[name]})[-1].is_floating_point():
            spoiled = spoil(good, name, lambda tensor: tensor.clone().requires_grad_())
            assert_refused(op, spoiled, f"{'out' if name == 'log_probs' else name} requires grad", [through_wrapper])
            with torch.no_grad():
                through_wrapper(op, spoiled)


@pytest.mark.parametrize(("op", "name"), [(op, name) for op in OP_NAMES for name in schema(op) if name in BAD_OPTIONS])
def test_a_bad_option(device, op, name):
    good = {key: value for key, value in GOOD[op]()[0].items() if key != f"row_{name}"}
    for value in BAD_OPTIONS[name]:
        assert_refused(op, good | {name: value}, name)
    through_wrapper(op, good)
