"""The specs' calls, which have digests and which compute-sanitizer sees, reach every kernel in the library.

Run with `-s` to list the kernels.
"""

import re
from pathlib import Path

import pytest
import torch

import samebits
from host_calls import run_on
from record import DTYPES, op_calls
from samebits.check.specs import ALL_SPECS

HOPPER_ONLY = re.compile(
    r"(queue|resident|resident_int4|wgmma|project)_kernel|mla_kernel<MlaShape<\w+,\d+,true|shortlist_kernel<.*,true>"
)


def short(name):
    return re.sub(r"^void|samebits::|cuda::|\(anonymous namespace\)::|\s", "", torch._C._demangle(name))


def family(instance):
    """Its name, and its first parameter's type, since two ops may each have a kernel of one name."""
    return re.match(r"\w+", instance)[0], re.findall(r"\((\w+Params)", instance)[-1]


def built_kernels():
    """The names under which the library registers its kernels with the CUDA runtime."""
    library = Path(samebits.__file__).with_name("libsamebits.so").read_bytes()
    names = {short(name.decode()) for name in re.findall(rb"(?<=\0)_ZN8samebits4cuda\w*_kernel[IE]\w*(?=\0)", library)}
    return {name for name in names if not name.startswith("launch_")}


@pytest.mark.skipif(not samebits.built_architectures(), reason="samebits was built without CUDA")
def test_the_library_names_every_kernel_in_the_source():
    sources = "".join(path.read_text() for path in (Path(__file__).parents[2] / "csrc").rglob("*.cu*"))
    in_source = re.findall(r"__global__ void.*?(\w+_kernel)\(", sources, re.DOTALL)
    assert len(in_source) == sources.count("__global__")
    assert {family(kernel)[0] for kernel in built_kernels()} == set(in_source)


@pytest.mark.parametrize("device", ["cuda"])  # not the fixture: tensors are made on the CPU
def test_the_calls_launch_every_kernel(device):
    device = torch.device(device)
    calls = [(spec, call) for spec in ALL_SPECS.values() for dtype in DTYPES for call in op_calls(spec, device, dtype)]
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for spec, call in calls:
            run_on(device, spec.op, call.arguments)
        torch.cuda.synchronize()
    launched, built = {short(event.name) for event in profile.events() if "samebits" in event.name}, built_kernels()
    for kernel in sorted(built | launched):
        print("launched" if kernel in launched else "not launched", kernel)

    has_wgmma = samebits.plan_mla_attention(1, 1, 16, 64, kernel="wgmma", device=device).supported
    reachable = {kernel for kernel in built if has_wgmma or not HOPPER_ONLY.search(kernel)}
    assert set(map(family, reachable)) - set(map(family, built & launched)) == set()
    if samebits.device_facts(device).sm_count == samebits.DeviceFacts().sm_count:  # some choices follow the SM count
        assert sorted(reachable - launched) == []
