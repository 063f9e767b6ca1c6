"""Instructions that nvcc 13.0 has made of correct source, and that do not do what the source says."""

import importlib.metadata
import os
import re
import subprocess
from pathlib import Path

import pytest

import samebits

WRONG = {
    "an asynchronous copy whose L2 policy is in an odd register pair, which faults": r"LDGSTS.*desc\[UR\d*[13579]\]",
    "a 16-bit float converted to an integer, where its low byte was asked for": r"F2I\.U8\.B?F16",
}


def tool(name):
    package = importlib.metadata.distribution(f"nvidia-cuda-{name}")
    return next(Path(package.locate_file(file)) for file in package.files if file.name == name)


@pytest.mark.skipif(not samebits.built_architectures(), reason="samebits was built without CUDA")
def test_the_library_holds_no_known_miscompilation():
    library = Path(samebits.__file__).with_name("libsamebits.so")
    environment = os.environ | {"NVDISASM_PATH": str(tool("nvdisasm").parent)}
    listing = subprocess.run([tool("cuobjdump"), "-sass", library], env=environment, capture_output=True, check=True)
    code = listing.stdout.decode()
    assert re.search(r"LDGSTS.*\[R\d+", code), "the listing's form has changed"
    for what, pattern in WRONG.items():
        assert not re.findall(pattern, code), what
