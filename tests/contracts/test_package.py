"""What programs are written against: the ops' schemas, and importing."""

import subprocess
import sys
from pathlib import Path

import torch

import samebits

# A released schema may only gain arguments at its end, with defaults.
SCHEMAS = Path(__file__).with_name("schemas.txt").read_text().splitlines()


def test_schemas():
    registered = [str(schema) for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("samebits::")]
    assert sorted(registered) == sorted(SCHEMAS)


def test_every_op_has_a_wrapper_and_a_reference():
    for schema in SCHEMAS:
        name = schema.removeprefix("samebits::").partition("(")[0]
        assert name in samebits.__all__
        assert getattr(samebits, name).__doc__
        assert callable(getattr(samebits.reference, name))


def test_import_from_anywhere_with_torch_alone(tmp_path):
    program = """
import sys
sys.modules["transformers"] = sys.modules["safetensors"] = None
import samebits, torch
print(samebits.linear(torch.ones(3), torch.ones(1, 3)).item())
from samebits.cli import main
sys.exit(main(["generate", "some/model", "hello"]))
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert (result.stdout, result.returncode) == ("3.0\n", 2)
    assert result.stderr.splitlines() == [
        "samebits: error: this needs transformers: install samebits with its hf extra, `pip install '.[hf]'`"
    ]
