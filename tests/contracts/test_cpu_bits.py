"""On the CPU, neither the instruction set nor the thread count changes a bit."""

import pytest
import torch

import samebits
from attention_cases import FLOAT8, random_case
from support import INF, NAN, assert_same_bits, ints


def run_every_op(dtype):
    torch.manual_seed(0)
    x = (torch.randn(20, 2100) * torch.randn(20, 2100).mul(3).exp()).to(dtype)
    x[0, :3] = torch.tensor([NAN, -INF, -0.0])
    weight, residual = torch.randn(70, 2100).to(dtype), x.flip(0)
    heads = x.view(2, 10, 30, 70)
    caches, scale = [torch.zeros(heads.shape, dtype=FLOAT8) for _ in "kv"], torch.zeros(heads.shape[:3])
    samebits.kv_write(*caches, heads, heads, ints([0, 0]), k_scale=scale)
    options = {"softcap": 5.0, "alibi_slopes": torch.rand(8), "sinks": torch.randn(8), "float8": "token"}
    out, lse = random_case(dtype, [1500, 70], 5, head_dim=72).run()
    return [
        out,
        lse,
        *random_case(dtype, [1500, 70], 3, head_dim=46, **options).run(),
        *samebits.merge_attention([out, out.flip(0)], [lse, lse.flip(0)]),
        *(samebits.linear(x[:rows], weight, weight[0, :70]) for rows in (1, 2, 3, 20)),
        samebits.add_rmsnorm(residual, x, weight[0]),
        residual,
        samebits.gated_silu(x, x.flip(1)),
        samebits.rope(heads, ints([5, 100_000]), torch.rand(33)),
        *samebits.select(x),
        *caches,
        scale,
    ]


def test_instruction_sets_agree(dtype, monkeypatch):
    if samebits.cpu_isa() == "portable":
        pytest.skip("this processor runs only the portable kernels")
    best = run_every_op(dtype)
    monkeypatch.setenv("SAMEBITS_CPU_ISA", "portable")
    assert samebits.cpu_isa() == "portable"
    assert_same_bits(run_every_op(dtype), best)


def test_thread_counts_agree(dtype):
    default, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(run_every_op(dtype))
    finally:
        torch.set_num_threads(default)
    assert_same_bits(results[1:], results[:1] * 2)


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("SAMEBITS_CPU_ISA", "mmx")
    with pytest.raises(RuntimeError, match=r"SAMEBITS_CPU_ISA needs to be portable.* got mmx"):
        samebits.select(torch.ones(2))
