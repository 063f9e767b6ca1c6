"""Attention calls as data, and rewrites of a call that must not change a row's bits."""

import math
from dataclasses import dataclass, field, replace

import torch

import samebits
from host_calls import unwritten
from samebits import reference
from support import NAN, assert_accurate, assert_same_bits, bits, ints

FLOAT8 = torch.float8_e4m3fn
SCALES = ("k_scale", "v_scale")
SCHEDULES = ("whole", "split", "balanced", "prefill", "mixed")


def poison(tensor):
    """Fills with NaN, in float8 too."""
    if tensor.dtype == FLOAT8:
        bits(tensor).fill_(0x7F)
    else:
        tensor.fill_(NAN)
    return tensor


def poisoned(like, shape):
    return poison(like.new_empty(shape))


@dataclass(frozen=True)
class Case:
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    lens: list[int]
    options: dict = field(default_factory=dict)

    @property
    def out_shape(self):
        return (*self.q.shape[:-1], self.v.shape[-1])

    def with_options(self, **options):
        return replace(self, options={**self.options, **options})

    def run(self, **extra):
        """(out, lse), written over NaN."""
        buffers = {"out": poisoned(self.q, self.out_shape), "lse": torch.full(self.q.shape[:-1], NAN)}
        options = {**buffers, **self.options, **extra}
        return samebits.attention(self.q, self.k, self.v, ints(self.lens), return_lse=True, **options)

    def call(self):
        """The wrapper's arguments, for `run_on`."""
        inputs = {"q": self.q, "k_cache": self.k, "v_cache": self.v, "seq_lens": ints(self.lens)}
        outputs = {"out": unwritten(self.out_shape, self.q.dtype), "lse": unwritten(self.q.shape[:-1])}
        return outputs | inputs | self.options | {"return_lse": True}

    def exact(self):
        return reference.attention(self.q.double(), self.k, self.v, ints(self.lens), return_lse=True, **self.options)

    def plan(self, schedule=None, device=None):
        _, q_heads, rows, head_dim = self.q.shape
        return samebits.plan_attention(
            len(self.lens), rows, q_heads, self.k.shape[1], head_dim, max(self.lens), dtype=self.q.dtype,
            cache_dtype=self.k.dtype, ragged="row_offsets" in self.options, tree="parents" in self.options,
            aligned=math.gcd(head_dim, self.v.shape[-1]) * self.k.element_size() % 16 == 0, schedule=schedule,
            value_dim=self.v.shape[-1], device=device or self.q.device,
        )  # fmt: skip

    def schedules(self):
        return [name for name in SCHEDULES if self.plan(name).supported]

    def rows_of(self, sequence):
        """The index of a sequence's rows in q, out and lse."""
        if "row_offsets" not in self.options:
            return slice(sequence, sequence + 1), slice(None), slice(0, self.q.shape[2])
        return slice(0, 1), slice(None), slice(*self.options["row_offsets"][sequence : sequence + 2].tolist())

    def map_tokens(self, change):
        """Applies `change` to every tensor that has an entry for each token."""
        scales = {name: change(self.options[name]) for name in SCALES if self.options.get(name, self.q).ndim == 3}
        return replace(self, k=change(self.k), v=change(self.v)).with_options(**scales)

    def alone(self, sequence):
        """One sequence of a contiguous cache, as a call of its own."""
        one, rows = slice(sequence, sequence + 1), self.rows_of(sequence)
        options = dict(self.map_tokens(lambda tensor: tensor[one]).options)
        options.pop("row_offsets", None)
        if "parents" in options:
            options["parents"] = options["parents"][rows[0], rows[2]]
        if "key_starts" in options:
            options["key_starts"] = options["key_starts"][one]
        if "alibi_slopes" in options and options["alibi_slopes"].ndim == 2:
            options["alibi_slopes"] = options["alibi_slopes"][one]
        return Case(self.q[rows], self.k[one], self.v[one], self.lens[one], options)

    def decode_step(self, row):
        """One causal row of a single sequence, as the step of plain decoding that it stands for."""
        options = dict(self.options)
        parents = options.pop("parents")[0].tolist() if "parents" in options else range(-1, row)
        path = [row]
        while parents[path[0]] >= 0:
            path.insert(0, parents[path[0]])
        prefix = self.lens[0] - self.q.shape[2]

        def keep_path(tensor):
            kept = poisoned(tensor, tensor.shape)
            kept[:, :, : max(prefix, 0)] = tensor[:, :, : max(prefix, 0)]
            for depth, node in enumerate(path):
                if prefix + depth >= 0:
                    kept[:, :, prefix + depth] = tensor[:, :, prefix + node]
            return kept

        step = Case(self.q[:, :, row : row + 1], self.k, self.v, [max(prefix + len(path), 0)], options)
        return step.map_tokens(keep_path)

    def paged(self, page_size, tokens_first=False):
        """The same tokens on shuffled pages. Unused table entries are -1, and spare pages hold NaN."""
        batch, heads, capacity = self.k.shape[:3]
        pages = math.ceil(capacity / page_size)
        table = torch.randperm(batch * pages + 2)[2:].view(batch, pages)

        def scatter(tensor):
            tail = tensor.shape[3:]
            padded = poisoned(tensor, (batch, heads, pages * page_size, *tail))
            padded[:, :, :capacity] = tensor
            pool = poisoned(tensor, (batch * pages + 2, heads, page_size, *tail))
            if tokens_first:
                pool = poisoned(tensor, (len(pool), page_size, heads, *tail)).transpose(1, 2)
            bits(pool)[table] = bits(padded).unflatten(2, (pages, page_size)).transpose(1, 2)
            return pool

        used = torch.arange(pages) * page_size < ints(self.lens)[:, None]
        return self.map_tokens(scatter).with_options(block_table=table.where(used, -1).int())

    def left_padded(self, padding):
        """The same sequences, `padding` slots later."""

        def shift(tensor):
            shifted = poisoned(tensor, (*tensor.shape[:2], padding + tensor.shape[2], *tensor.shape[3:]))
            shifted[:, :, padding:] = tensor
            return shifted

        starts = self.options.get("key_starts", ints([0] * len(self.lens))) + padding
        moved = replace(self.map_tokens(shift), lens=[length + padding for length in self.lens])
        return moved.with_options(key_starts=starts)


def random_case(dtype, lens, rows=1, heads=(8, 2), head_dim=64, float8=None, value_dim=None, **options):
    """NaN fills every dead slot.

    Args:
        rows: for each sequence, or a list for a ragged call.
        float8: how the cache is scaled, if it is float8: "none", "tensor", "head" or "token".
    """
    q_heads, kv_heads = heads
    if isinstance(rows, list):
        options["row_offsets"] = ints([0, *rows]).cumsum(0)
        q = torch.randn(1, q_heads, sum(rows), head_dim)
    else:
        q = torch.randn(len(lens), q_heads, rows, head_dim)
    shape = (len(lens), kv_heads, max(lens) + 5)
    k, v = (torch.randn(*shape, size).to(FLOAT8 if float8 else dtype) for size in (head_dim, value_dim or head_dim))
    if scale_shape := {"tensor": (1,), "head": (kv_heads,), "token": shape}.get(float8):
        options |= {name: torch.rand(scale_shape) + 0.5 for name in SCALES}

    def poison_dead_slots(tensor):
        for sequence, length in enumerate(lens):
            poison(tensor[sequence, :, length:])
        return tensor

    return Case((2 * q).to(dtype), k, v, lens, options).map_tokens(poison_dead_slots)


def random_parents(rng, rows):
    """Mostly deep chains, with branches and a few extra roots."""
    return [row - 1 if rng.random() < 0.6 else rng.randrange(-1, row) for row in range(rows)]


def check_accuracy(case, result=None):
    """Holds a 16-bit result to the correctly rounded one, which no op of torch's can beat."""
    (out, lse), (exact, exact_lse) = result or case.run(), case.exact()
    assert_accurate(out, exact, exact.to(out.dtype))
    torch.testing.assert_close(lse.double(), exact_lse, atol=2e-5, rtol=1e-6)


def check_promise(case, steps=8):
    """Every schedule, page layout and padding, each sequence alone, and up to `steps` rows of each as decode steps."""
    result = case.run()
    for schedule in case.schedules():
        assert_same_bits(case.run(schedule=schedule), result, f"with schedule {schedule}")
        assert_same_bits(case.paged(16, tokens_first=True).run(schedule=schedule), result, f"paged, with {schedule}")
    assert_same_bits(case.paged(7).run(), result, "with pages of 7")
    if (case.options.get("key_starts", ints([0])) >= 0).all():
        assert_same_bits(case.left_padded(37).run(), result, "with left padding")
    for sequence in range(len(case.lens)):
        alone = case.alone(sequence)
        in_batch = [part[case.rows_of(sequence)] for part in result]
        assert_same_bits(alone.run(), in_batch, f"for sequence {sequence} alone")
        rows = alone.q.shape[2] if case.options.get("causal", True) else 0
        for row in range(rows - 1, -1, -max(1, rows // steps)):
            as_verified = [part[:, :, row : row + 1] for part in in_batch]
            assert_same_bits(alone.decode_step(row).run(), as_verified, f"for row {row} of sequence {sequence}")
