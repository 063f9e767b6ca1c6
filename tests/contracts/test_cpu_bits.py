"""On the CPU, neither the processor, the instruction set nor the thread count changes a bit."""

import json

import pytest
import torch

import samebits
from cpu_ops import DIGESTS, INSTRUCTION_SETS, OPS, Inputs, digest
from op_calls import OP_NAMES
from support import assert_same_bits, misaligned


@pytest.fixture
def set_threads():
    default = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(default)


@pytest.fixture(params=INSTRUCTION_SETS)
def isa(request, monkeypatch):
    monkeypatch.setenv("SAMEBITS_CPU_ISA", request.param)
    assert samebits.cpu_isa() == request.param


def test_every_op_is_covered():
    assert set(OPS) == set(OP_NAMES)


@pytest.mark.parametrize("op", OPS)
def test_instruction_sets_and_thread_counts_agree(op, dtype, monkeypatch, set_threads):
    want = OPS[op](Inputs(dtype))
    for name in INSTRUCTION_SETS:
        monkeypatch.setenv("SAMEBITS_CPU_ISA", name)
        for threads in (1, 2, 5):
            set_threads(threads)
            assert_same_bits(OPS[op](Inputs(dtype)), want, f"with {name} and {threads} threads")


@pytest.mark.parametrize("op", OPS)
def test_unaligned_views_agree(op, dtype, isa):
    assert_same_bits(OPS[op](Inputs(dtype, misaligned)), OPS[op](Inputs(dtype)))


@pytest.mark.parametrize("op", OPS)
def test_digests(op, dtype, isa):
    assert digest(OPS[op](Inputs(dtype))) == json.loads(DIGESTS.read_text())[op][str(dtype)]


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("SAMEBITS_CPU_ISA", "mmx")
    with pytest.raises(RuntimeError, match=r"SAMEBITS_CPU_ISA needs to be portable.* got mmx"):
        samebits.select(torch.ones(2))
