"""Every op on fixed inputs of odd sizes, large enough for five threads.

The inputs come from integer arithmetic alone, so they are the same on every machine and under every torch. After a
deliberate change to an order of sums, run this file to write new digests.
"""

import hashlib
import json
import math
from pathlib import Path

import torch

import samebits
from attention_cases import FLOAT8
from mla_cases import FORMATS, as_extra, empty_cache
from support import INF, bits, ints

_NAMES = ["portable", "avx2", "avx512"]
INSTRUCTION_SETS = _NAMES[: _NAMES.index(samebits.cpu_isa()) + 1]
DIGESTS = Path(__file__).parent / "contracts" / "cpu_digests.json"


class Inputs:
    """`view` is applied to each tensor of data."""

    def __init__(self, dtype, view=lambda tensor: tensor):
        self.dtype, self.view, self._drawn = dtype, view, 0

    def integers(self, below, *shape):
        state = torch.arange(self._drawn, self._drawn + math.prod(shape))
        self._drawn += len(state)
        for _ in range(3):
            state = ((state ^ state >> 15) * 747796405 + 2891336453) % 2**32
        return (state * below >> 32).view(shape)

    def uniform(self, *shape, dtype=None, scale=2):
        """From -scale to scale, a power of two."""
        return self.view(((self.integers(2**24, *shape) - 2**23).float() * (scale / 2**23)).to(dtype or self.dtype))

    def wild(self, *shape):
        """Magnitudes far apart, and special values in the first row."""
        values = self.uniform(*shape, dtype=torch.float32, scale=2**-14) * (1 << self.integers(24, *shape))
        values = values.to(self.dtype)
        first = values.view(-1)
        first[:2] = torch.tensor([-INF, -0.0])
        bits(first)[2:4] = torch.tensor([-1, 1])  # a NaN and a subnormal, which torch's casts give by processor
        return self.view(values)


def run_attention(draw):
    def call(rows, heads, head_dim, lens, stored=None, **options):
        q = draw.uniform(len(lens), heads[0], rows, head_dim)
        k, v = (draw.uniform(len(lens), heads[1], max(lens), head_dim, dtype=stored) for _ in "kv")
        return samebits.attention(q, k, v, ints(lens), return_lse=True, **options)

    def floats(*shape):
        return draw.uniform(*shape, dtype=torch.float32)

    scores = {"softcap": 5.0, "alibi_slopes": floats(6).abs() / 64, "sinks": floats(6), "window": 500}
    paged = [draw.uniform(40, 2, 7, 64) for _ in "kv"]
    ragged = {"block_table": draw.integers(41, 2, 30), "row_offsets": ints([1, 40, 43]), "key_starts": ints([3, 0])}
    return [
        *(part for group in range(1, 10) for part in call(1, (group, 1), 128, [300])),
        *call(5, (8, 2), 72, [1500, 70, 2]),
        *call(3, (6, 2), 45, [900, 70], FLOAT8, k_scale=floats(2, 2, 900), v_scale=floats(2, 2, 900), **scores),
        *call(7, (2, 1), 200, [515], parents=ints([[-1, 0, 0, 2, 1, -1, 3]]), lanes=3),
        *samebits.attention(draw.uniform(1, 4, 45, 64), *paged, ints([210, 99]), return_lse=True, **ragged),
    ]


def run_merge_attention(draw):
    outs = [draw.wild(2, 9, 23, 77) for _ in range(3)]
    return samebits.merge_attention(outs, [draw.uniform(2, 9, 23, dtype=torch.float32, scale=8) for _ in outs])


def written_latents(draw, form, values):
    cache = empty_cache(form, draw.dtype, *values.shape[:2])
    cache = {name: draw.view(tensor) for name, tensor in cache.items()}
    samebits.mla_write(content=values[..., :512], rotary=values[..., 512:], positions=ints([0] * len(values)), **cache)
    return cache


def run_mla_write(draw):
    return [part for form in FORMATS for part in written_latents(draw, form, draw.wild(2, 9, 576)).values()]


def run_mla_attention(draw):
    results, options = [], {"scale": 0.07, "lanes": 3, "return_lse": True}
    extra = as_extra(written_latents(draw, "656 bytes", draw.uniform(1, 37, 576)))
    for heads, form in enumerate(FORMATS, 1):
        q, cache = draw.uniform(1, heads, 3, 576), written_latents(draw, form, draw.uniform(1, 900, 576))
        results += samebits.mla_attention(q, seq_lens=ints([899]), sinks=draw.uniform(heads), **cache, **options)
        indices = {"indices": draw.integers(1000, 1, 3, 300) - 50, "extra_indices": draw.integers(40, 1, 3, 70)}
        results += samebits.mla_attention(q, **cache, **extra, **indices, **options)
    q, q_scale = draw.uniform(1, 37, 1, 320, dtype=FLOAT8), draw.uniform(1, 37, 1, dtype=torch.float32)
    return [*results, *samebits.mla_attention(q, draw.uniform(1, 70, 320), value_dim=256, q_scale=q_scale, **options)]


def run_kv_write(draw):
    k, v, results = draw.wild(2, 10, 33, 70), draw.wild(2, 10, 33, 70), []
    scales = {"k_scale": torch.zeros(k.shape[:3]), "v_scale": ints(range(1, 11)) / 4}
    for stored, options in ((draw.dtype, {}), (FLOAT8, scales)):
        caches = [draw.view(torch.zeros(k.shape, dtype=stored)) for _ in "kv"]
        samebits.kv_write(*caches, k, v, ints([0, 2]), **options)
        results += [*caches, *options.values()]
    return results


def run_rope_kv_write(draw):
    q, k, v = (draw.wild(2, heads, 33, 70) for heads in (20, 10, 10))
    caches = [draw.view(torch.zeros_like(k)) for _ in "kv"]
    inv_freq, norms = (
        draw.uniform(33, dtype=torch.float32),
        {"q_weight": draw.uniform(70), "k_weight": draw.uniform(70)},
    )
    return [samebits.rope_kv_write(*caches, q, k, v, ints([0, 2]), inv_freq, **norms), *caches]


def run_kv_accept(draw):
    caches = [draw.uniform(4, 10, 40, 71) for _ in "kv"]
    samebits.kv_accept(*caches, ints([0, 3, 1, 5]), torch.arange(0, 32, 2).expand(4, -1))
    return caches


def run_linear(draw):
    x, weight, bias = draw.wild(67, 2101), draw.uniform(83, 2101, scale=2**-4), draw.uniform(83)
    return [samebits.linear(x[-rows:], weight, bias) for rows in (*range(1, 10), 67)]


def run_candidate_head(draw):
    hidden, down, lm_head = draw.uniform(7, 1104), draw.uniform(80, 1104, scale=2**-4), draw.uniform(1003, 1104)
    forms = [
        (draw.uniform(1003, 80), None),
        ((draw.integers(256, 1003, 80) - 128).to(torch.int8), draw.uniform(1003)),
        (draw.integers(256, 1003, 40).to(torch.uint8), draw.uniform(1003, 2, 2)),
    ]
    hidden, down, lm_head = (tensor.clone() for tensor in (hidden / 32, down, lm_head))  # this op asks for alignment
    return [
        part
        for up, scale in forms
        for part in samebits.candidate_head(
            hidden, down, up.clone(), lm_head, 37, up_scale=None if scale is None else scale.clone()
        )
    ]


def run_add_rmsnorm(draw):
    residual = draw.uniform(23, 2101)
    return [samebits.add_rmsnorm(residual, draw.wild(23, 2101), draw.uniform(2101)), residual]


def run_rope(draw):
    x, inv_freq = draw.wild(2, 10, 31, 71), draw.uniform(33, dtype=torch.float32, scale=1)
    return [samebits.rope(x, ints([5, 100_000]), inv_freq, interleaved=pairs) for pairs in (False, True)]


def run_sample(draw):
    logits, seeds, positions = draw.uniform(23, 2101, scale=4), draw.integers(2**31, 23) << 30, draw.integers(999, 23)
    filters = [{}, {"top_k": 300}, {"top_p": 0.4}, {"temperature": 1.7, "top_k": 900, "top_p": 0.8, "min_p": 0.02}]
    return [
        *(samebits.sample(logits, seeds, positions, **options) for options in filters),
        samebits.sample(draw.wild(23, 2101), seeds, positions, temperature=99.0, token_ids=draw.integers(9999, 2101)),
    ]


def run_log_probs(draw):
    ids = draw.integers(2103, 23, 5) - 1
    return [
        samebits.log_probs(logits, ids, temperature=0.7) for logits in (draw.wild(23, 2101), draw.uniform(23, 2101))
    ]


OPS = {
    "attention": run_attention,
    "merge_attention": run_merge_attention,
    "mla_attention": run_mla_attention,
    "mla_write": run_mla_write,
    "kv_write": run_kv_write,
    "rope_kv_write": run_rope_kv_write,
    "kv_accept": run_kv_accept,
    "linear": run_linear,
    "candidate_head": run_candidate_head,
    "embed": lambda draw: [samebits.embed(draw.uniform(9, 2101), draw.integers(11, 23) - 1)],
    "rmsnorm": lambda draw: [samebits.rmsnorm(draw.wild(23, 2101), draw.uniform(2101), weight_offset=1.0)],
    "add_rmsnorm": run_add_rmsnorm,
    "gated_silu": lambda draw: [samebits.gated_silu(draw.wild(23, 2101), draw.uniform(23, 2101))],
    "rope": run_rope,
    "select": lambda draw: samebits.select(draw.wild(23, 2101)),
    "sample": run_sample,
    "log_probs": run_log_probs,
}


def digest(results):
    data = b"".join(bytes(bits(part).contiguous().view(torch.uint8).flatten().tolist()) for part in results)
    return hashlib.sha256(data).hexdigest()[:16]


if __name__ == "__main__":
    dtypes = (torch.float16, torch.bfloat16, torch.float32)
    table = {op: {str(dtype): digest(run(Inputs(dtype))) for dtype in dtypes} for op, run in OPS.items()}
    DIGESTS.write_text(json.dumps(table, indent=2) + "\n")
