"""What programs are written against: the ops' schemas, and importing."""

import inspect
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import samebits
from record import SCHEMAS, registered_schemas
from samebits.check.inputs import Inputs
from samebits.check.specs import ALL_SPECS
from samebits.integrations import flash_attn, flash_mla, transformers


def test_schemas():
    """A released schema may only gain arguments at its end, with defaults. `python tests/record.py` writes the file."""
    assert registered_schemas("samebits") == SCHEMAS.read_text().splitlines()


def test_every_op_has_a_spec():
    ours = [name for name in torch._C._dispatch_get_all_op_names() if "samebits" in name]
    compiled = [name for name in ours if "csrc/binding/" in torch._C._dispatch_dump(name)]
    assert sorted(compiled) == sorted(spec.op.name() for spec in ALL_SPECS.values())


def test_a_public_op_has_a_wrapper_a_reference_and_a_whole_spec(spec):
    assert spec.name in samebits.__all__
    assert spec.wrapper.__doc__
    assert callable(spec.reference)
    inputs = Inputs(torch.device("cpu"), torch.float16)
    assert all(next(part(inputs), None) for part in (spec.cases, spec.in_full, spec.limits))


def test_everything_public_has_a_docstring_and_types():
    for module in (samebits, flash_attn, flash_mla, transformers):
        for public in (getattr(module, name) for name in module.__all__):
            assert public.__doc__, public
            if inspect.isfunction(public) and "Tensor" in str(inspect.signature(public).parameters):
                assert re.search(r"\[[^]]+\]`", public.__doc__), f"{public} gives no shape"
    assert (Path(samebits.__file__).parent / "py.typed").exists()


@pytest.mark.slow
def test_an_old_torch_gets_a_clear_error():
    program = "import torch; torch.__version__ = type(torch.__version__)('2.9.1+cu128'); import samebits"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "ImportError: samebits needs torch 2.10 or later, got 2.9.1+cu128" in result.stderr


@pytest.mark.slow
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


@pytest.mark.slow
def test_import_from_another_folder_before_torch_reaches_the_gpu(cuda, tmp_path):
    program = f"""
import sys
sys.path.append({str(Path(samebits.__file__).parents[1])!r})
import samebits, torch
print(samebits.linear(torch.ones(3, device="cuda"), torch.ones(1, 3, device="cuda")).item())
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == "3.0\n", result.stderr


@pytest.mark.skipif(not shutil.which("nm"), reason="nm is not installed")
def test_a_change_of_torch_version_leaves_no_symbol_missing():
    """Only torch's C interface is stable. `make install-matrix` runs one wheel under two versions."""
    libraries = sorted(Path(samebits.__file__).parent.glob("*.so"))
    needed = subprocess.run(["nm", "-DCu", *libraries], capture_output=True, text=True, check=True).stdout
    assert "aoti_torch_" in needed
    assert re.findall(r".*\b(?:at|c10|torch|caffe2)::.*", needed) == []
