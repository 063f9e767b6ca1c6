"""MLA calls as data, and rewrites of a call that must not change a row's bits."""

import math
from dataclasses import dataclass, replace

import torch

import samebits
from attention_cases import FLOAT8, poisoned
from host_calls import unwritten
from samebits import reference
from samebits.reference._mla import v4_pages, v4_tokens
from support import NAN, assert_accurate, assert_same_bits, bits, ints

FORMATS = ["plain", "two caches", "float8", "token scales", "656 bytes", "584 bytes"]
COLUMNS = [(512, 64), (512, 0), (256, 64), (256, 0)]
TOKEN_ARGUMENTS = ("kv_cache", "kv_scale", "rope_cache")
ROW_ARGUMENTS = ("indices", "index_positions", "extra_indices", "extra_index_positions")


def columns_of(form):
    """The sizes of key that a format can hold, the usual one first."""
    return {"656 bytes": [(512, 64)], "584 bytes": [(512, 0)]}.get(form, COLUMNS)


def formats_of(columns):
    return [form for form in FORMATS if columns in columns_of(form)]


def content_and_rotary(keys, columns):
    """As mla_write's arguments."""
    content, rotary = keys.split(columns, -1)
    return {"content": content, "rotary": rotary if columns[1] else None}


def is_v4(value):
    return isinstance(value, torch.Tensor) and value.element_size() == 1 and value.shape[-1:] == (584,)


def relaid(arguments, layout):
    """Calls `layout`, which may move any row of a tensor, with each page of a 584-byte cache as one row."""
    whole = {name: value.flatten(1) for name, value in arguments.items() if is_v4(value)}
    moved = layout(arguments | whole)
    return moved | {name: moved[name].unflatten(1, (-1, 584)) for name in whole}


def empty_cache(form, dtype, pages, page_size, columns=None):
    """The arguments that name a cache, full of NaN."""

    def nans(stored, *tail):
        return poisoned(torch.empty(0, dtype=stored), (pages, page_size, *tail))

    content, rotary = columns or columns_of(form)[0]
    if form == "584 bytes":  # with pages padded as FlashMLA's tests pad them
        padded = torch.full((pages, math.ceil(page_size * 584 / 576) * 576), 0xFF, dtype=torch.uint8)
        return {"kv_cache": padded[:, : page_size * 584].unflatten(1, (page_size, 584))}
    if form == "656 bytes":
        return {"kv_cache": torch.full((pages, page_size, 656), 0xFF, dtype=torch.uint8)}
    if form == "plain":
        return {"kv_cache": nans(dtype, content + rotary)}
    if form == "float8":
        return {"kv_cache": nans(FLOAT8, content + rotary), "kv_scale": torch.tensor([0.03])}
    cache = {"kv_cache": nans(dtype, content)}
    if form == "token scales":
        cache = {"kv_cache": nans(FLOAT8, content), "kv_scale": nans(torch.float32)}
    return cache | ({"rope_cache": nans(dtype, rotary)} if rotary else {})


def random_cache(form, dtype, lens, columns):
    """A contiguous cache, with NaN in every dead slot."""
    capacity = max(lens) + 5
    cache = empty_cache(form, dtype, len(lens), capacity, columns)
    keys = torch.randn(len(lens), capacity, sum(columns)).to(dtype)
    positions = torch.arange(capacity).where(torch.arange(capacity) < ints(lens)[:, None], -1)
    samebits.mla_write(**content_and_rotary(keys, columns), positions=positions, **cache)
    return cache


def as_extra(arguments):
    names = {"kv_cache": "cache", "kv_scale": "scale"}
    return {f"extra_{names.get(name, name)}": value for name, value in arguments.items()}


@dataclass(frozen=True)
class MlaCase:
    dtype: torch.dtype
    arguments: dict

    def __getitem__(self, name):
        return self.arguments[name]

    def changed(self, **arguments):
        merged = self.arguments | arguments
        return replace(self, arguments={name: value for name, value in merged.items() if value is not None})

    def run(self, **extra):
        """(out, lse), written over NaN."""
        rows = self["q"].shape[:-1]
        buffers = {"out": torch.full((*rows, self["value_dim"]), NAN, dtype=self.dtype), "lse": torch.full(rows, NAN)}
        return samebits.mla_attention(**buffers | self.arguments | extra, return_lse=True)

    def call(self):
        """The wrapper's arguments, for `run_on`."""
        rows = self["q"].shape[:-1]
        outputs = {"out": unwritten((*rows, self["value_dim"]), self.dtype), "lse": unwritten(rows)}
        return outputs | self.arguments | {"return_lse": True}

    def exact(self, round_cache=False, **extra):
        """With `round_cache`, of the keys as torch would hold them: dequantised to the result's dtype."""
        arguments = self.arguments | extra
        for names in (TOKEN_ARGUMENTS, ("extra_cache", "extra_scale", "extra_rope_cache")):
            if round_cache and names[0] in arguments:
                values = reference.dequantize_latent(*(arguments.pop(name, None) for name in names))
                arguments[names[0]] = values.to(self.dtype)
        return reference.mla_attention(**arguments | {"q": self["q"].double()}, return_lse=True)

    def plan(self, device=None, **options):
        _, heads, rows, head_dim = self["q"].shape
        widths = [self[name].shape[2] for name in ("indices", "extra_indices") if name in self.arguments]
        return samebits.plan_mla_attention(
            len(self["seq_lens"]), rows, heads, 0, head_dim=head_dim, value_dim=self["value_dim"], dtype=self.dtype,
            ragged="row_offsets" in self.arguments, topk=max(widths, default=None),
            device=device or self["q"].device, **options,
        )  # fmt: skip

    def ways(self):
        """Every kernel and schedule that can run the call."""
        kernels = [kernel for kernel in ("mma", "wgmma") if self.plan(kernel=kernel).supported] or [None]
        ways = [{"kernel": k, "schedule": s} for k in kernels for s in ("whole", "split", "balanced")]
        return [way for way in ways if self.plan(**way).supported]

    def rows_of(self, sequence):
        """A sequence's batch and rows in q."""
        if "row_offsets" not in self.arguments:
            return slice(sequence, sequence + 1), slice(0, self["q"].shape[2])
        return slice(0, 1), slice(*self["row_offsets"][sequence : sequence + 2].tolist())

    def part(self, batch=slice(None), heads=slice(None), rows=slice(None)):
        """Cuts every tensor that has an entry for each query row or head."""
        cut = {}
        for name, value in self.arguments.items():
            if name == "q" or (name == "q_scale" and value.ndim == 3):
                cut[name] = value[batch, heads, rows]
            elif name in ROW_ARGUMENTS or (name.endswith(("q_scale", "counts")) and value.ndim == 2):
                cut[name] = value[batch, rows]
            elif name == "sinks":
                cut[name] = value[heads]
        return self.changed(**cut)

    def map_tokens(self, change):
        names = [name for name in TOKEN_ARGUMENTS if name in self.arguments and self[name].ndim > 1]
        if is_v4(self["kv_cache"]):
            return self.changed(kv_cache=v4_pages(change(v4_tokens(self["kv_cache"]))))
        return self.changed(**{name: change(self[name]) for name in names})

    def alone(self, sequence):
        """One sequence, as a call of its own."""
        one, (batch, rows) = slice(sequence, sequence + 1), self.rows_of(sequence)
        case = self.part(batch, rows=rows).changed(row_offsets=None)
        names = ("seq_lens", "key_starts", "index_counts", "extra_index_counts")
        case = case.changed(
            **{name: self[name][one] for name in names if name in self.arguments and self[name].ndim == 1}
        )
        if "block_table" in self.arguments:
            return case.changed(block_table=self["block_table"][one])
        return case if "indices" in self.arguments else case.map_tokens(lambda tensor: tensor[one])

    def decode_step(self, row):
        """One causal row of a single sequence, as the step of plain decoding that it stands for."""
        shift = row + 1 - self["q"].shape[2] if self.arguments.get("lens_include_rows", True) else row
        return self.part(rows=slice(row, row + 1)).changed(seq_lens=(self["seq_lens"] + shift).clamp(min=0))

    def paged(self, page_size):
        """The same dense tokens on shuffled pages, among spare ones that hold NaN."""
        batch, capacity = self["kv_cache"].shape[:2]
        pages = math.ceil(capacity / page_size)
        table = torch.randperm(batch * pages + 2)[2:].view(batch, pages)

        def scatter(tensor):
            padded = spoiled(tensor, (batch, pages * page_size))
            padded[:, :capacity] = tensor
            pool = spoiled(tensor, (batch * pages + 2, page_size))
            bits(pool)[table] = bits(padded).unflatten(1, (pages, page_size))
            return pool

        return self.map_tokens(scatter).changed(block_table=table.int())

    def left_padded(self, padding):
        def shift(tensor):
            shifted = spoiled(tensor, (len(tensor), padding + tensor.shape[1]))
            shifted[:, padding:] = tensor
            return shifted

        starts = self.arguments.get("key_starts", torch.zeros_like(self["seq_lens"])) + padding
        return self.map_tokens(shift).changed(seq_lens=self["seq_lens"] + padding, key_starts=starts)


def spoiled(like, tokens):
    """Every byte is 0xFF, which is NaN in each type."""
    tensor = like.new_empty((*tokens, *like.shape[2:]))
    tensor.view(torch.uint8).fill_(0xFF)
    return tensor


def dense_case(dtype, lens, rows=1, heads=16, form="plain", columns=None, **options):
    """`rows` is for each sequence, or a list for a ragged call."""
    columns = columns or columns_of(form)[0]
    if isinstance(rows, list):
        options["row_offsets"] = ints([0, *rows]).cumsum(0)
    shape = (1, heads, sum(rows)) if isinstance(rows, list) else (len(lens), heads, rows)
    queries = {"q": torch.randn(*shape, sum(columns)).to(dtype), "scale": 0.07, "value_dim": columns[0]}
    return MlaCase(dtype, queries | random_cache(form, dtype, lens, columns) | {"seq_lens": ints(lens)} | options)


def random_indices(case, cache, live, topk):
    """Slots among the first `live` of each page, with repeats. A tenth are outside the cache."""
    (batch, _, rows, _), (pages, page_size) = case["q"].shape, cache["kv_cache"].shape[:2]
    shape = (batch, rows, topk)
    slots = torch.randint(pages, shape) * page_size + torch.randint(live, shape)
    outside = ints([-1, -7, pages * page_size])[torch.randint(3, shape)]
    return slots.where(torch.rand(shape) > 0.1, outside).int()


def sparse_case(dtype, batch, topk, rows=1, heads=16, form="plain", columns=None, extra=None, **options):
    """`extra` is the format and the `topk` of a second cache."""
    columns = columns or columns_of(form)[0]
    case = dense_case(dtype, [200] * batch, rows, heads, form, columns, **options)
    case = case.changed(indices=random_indices(case, case.arguments, 200, topk))
    if extra is None:
        return case
    cache = random_cache(extra[0], dtype, [37] * 3, columns)
    return case.changed(**as_extra(cache), extra_indices=random_indices(case, cache, 37, extra[1]))


def check_accuracy(case, result=None, device=None):
    """Holds a 16-bit result to the correctly rounded one over keys in that type, which no op of torch's can beat."""
    out, lse = result or case.run()
    (exact, exact_lse), (rounded, rounded_lse) = case.exact(), case.exact(round_cache=True)
    assert_accurate(out, exact, rounded.to(out.dtype))
    on_gpu = (device or out.device).type == "cuda"
    want_lse = rounded_lse if on_gpu else exact_lse  # the CPU does not round what it widens
    torch.testing.assert_close(lse.double(), want_lse, atol=2e-5, rtol=1e-6)


def check_promise(case, steps=3):
    """Every kernel, schedule, page size and padding; some of the heads; each sequence alone; rows as decode steps."""
    result = case.run()
    for way in case.ways():
        assert_same_bits(case.run(**way), result, f"with {way}")
    if not {"indices", "block_table"} & case.arguments.keys():
        for page_size in (7, 16, 64):
            assert_same_bits(case.paged(page_size).run(), result, f"with pages of {page_size}")
        if "key_starts" not in case.arguments:
            assert_same_bits(case.left_padded(37).paged(16).run(), result, "with left padding")
    some = slice(case["q"].shape[1] // 3, None, 2)
    assert_same_bits(case.part(heads=some).run(), [part[:, some] for part in result], "for some of the heads")
    for sequence in range(len(case["seq_lens"])):
        alone, (batch, rows) = case.alone(sequence), case.rows_of(sequence)
        in_batch = [part[batch, :, rows] for part in result]
        assert_same_bits(alone.run(), in_batch, f"for sequence {sequence} alone")
        count = alone["q"].shape[2] if case.arguments.get("causal", True) else 0
        for row in range(count - 1, -1, -max(1, count // steps)):
            as_verified = [part[:, :, row : row + 1] for part in in_batch]
            assert_same_bits(alone.decode_step(row).run(), as_verified, f"for row {row} of sequence {sequence}")
