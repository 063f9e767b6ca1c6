"""What programs are written against: the ops' schemas, and importing."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import torch

import samebits
from op_calls import OP_NAMES, SCHEMAS
from samebits.integrations import flash_attn, flash_mla, transformers


def test_schemas():
    """A released schema may only gain arguments at its end, with defaults."""
    registered = [str(schema) for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("samebits::")]
    assert sorted(registered) == sorted(SCHEMAS)


def test_every_op_has_a_wrapper_and_a_reference():
    for name in OP_NAMES:
        assert name in samebits.__all__
        assert getattr(samebits, name).__doc__
        assert callable(getattr(samebits.reference, name))


def test_everything_public_has_a_docstring_and_types():
    for module in (samebits, flash_attn, flash_mla, transformers):
        for public in (getattr(module, name) for name in module.__all__):
            assert public.__doc__, public
            if inspect.isfunction(public) and "Tensor" in str(inspect.signature(public).parameters):
                assert re.search(r"\[[^]]+\]`", public.__doc__), f"{public} gives no shape"
    assert (Path(samebits.__file__).parent / "py.typed").exists()


def test_an_old_torch_gets_a_clear_error():
    program = "import torch; torch.__version__ = type(torch.__version__)('2.9.1+cu128'); import samebits"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "ImportError: samebits needs torch 2.10 or later, got 2.9.1+cu128" in result.stderr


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
