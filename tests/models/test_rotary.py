"""Rotary frequencies: transformers' values, with bits that no machine changes."""

import decimal
import hashlib
import os
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from samebits.models.rotary import read_rotary

_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
ROPES = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 3.0},
    {"rope_type": "llama3", **_LLAMA3},
    _YARN,
    {**_YARN, "factor": None, "beta_fast": 16, "beta_slow": 2, "attention_factor": 1.5},
    {**_YARN, "truncate": False, "mscale": 0.7, "mscale_all_dim": 1.0},
]


def configs(rope):
    for head_dim, theta in ((40, 1e5), (64, 1e4), (96, 5e5), (128, 1e6)):
        parameters = {**rope, "rope_theta": theta}
        yield transformers.LlamaConfig(head_dim=head_dim, max_position_embeddings=131072, rope_parameters=parameters)


@pytest.mark.parametrize("rope", ROPES, ids=str)
def test_frequencies_are_transformers_but_for_its_last_bits(rope):
    for config in configs(rope):
        ours, theirs = read_rotary(config), LlamaRotaryEmbedding(config)
        torch.testing.assert_close(torch.tensor(ours.inv_freq), theirs.inv_freq, rtol=2**-21, atol=0)
        assert ours.attention_factor == pytest.approx(theirs.attention_scaling, rel=1e-15)


def test_the_bits_are_those_of_every_machine():
    with decimal.localcontext(decimal.Context(prec=2, traps=[decimal.FloatOperation, decimal.Inexact])):
        rotaries = [read_rotary(config) for rope in ROPES for config in configs(rope)]
    numbers = [number for rotary in rotaries for number in (*rotary.inv_freq, rotary.attention_factor)]
    assert hashlib.sha256(struct.pack(f"<{len(numbers)}d", *numbers)).hexdigest()[:16] == "283851d3e34460b1"


@pytest.mark.slow
def test_logits_do_not_follow_torchs_instruction_set():
    script = """
import hashlib, random, torch, samebits, tiny_models
model = tiny_models.tiny_model(head_dim=128, rope_parameters={"rope_type": "default", "rope_theta": 1e6})
draw = random.Random(0).random  # torch's own random numbers follow the instruction set
for weight in model.parameters():
    weight.data = torch.tensor([draw() - 0.5 for _ in range(weight.numel())]).view_as(weight)
print(hashlib.sha256(samebits.Decoder.from_transformers(model).logits(range(64)).numpy().data).hexdigest())
"""
    outputs = {
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | choice, cwd=Path(__file__).parents[1])
        for choice in ({}, {"ATEN_CPU_CAPABILITY": "default"})
    }
    assert len(outputs) == 1


def test_a_bad_number_is_named():
    config = transformers.LlamaConfig(rope_parameters={"rope_type": "default", "rope_theta": 0.0})
    with pytest.raises(ValueError, match="rope_theta needs to be finite and above 0"):
        read_rotary(config)
