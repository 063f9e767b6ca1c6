"""The programs in examples/."""

import runpy
from pathlib import Path

import torch

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_an_absorbed_deepseek_layer_matches_the_layer_itself(device, dtype):
    error = runpy.run_path(str(EXAMPLES / "deepseek_mla.py"))["relative_error"](dtype)
    assert error < {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}[dtype]
