import pytest
import torch

import samebits
from samebits.check.specs import ALL_SPECS, FAMILIES, PUBLIC_SPECS
from samebits.decoder import graphs, loop, rounds, state
from support import NO_GPU


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Runs the test on each backend. Tensors made without a device land on it."""
    with torch.device(request.param):
        yield torch.device(request.param)


@pytest.fixture(params=["cpu", "queued cpu", "cuda"])
def engine_device(request, monkeypatch):
    """For the decoder. The CPU also runs as a GPU does: with padded rows, and a round ahead of the host."""
    if request.param == "queued cpu":
        for module in (graphs, loop, rounds, state):
            monkeypatch.setattr(module, "is_queued", lambda _: True)
    return request.getfixturevalue("cuda") if request.param == "cuda" else torch.device("cpu")


@pytest.fixture
def cuda():
    """For a test that only makes sense on a GPU."""
    with torch.device("cuda"):
        yield torch.device("cuda")


@pytest.fixture(params=[torch.float16, torch.bfloat16, torch.float32], ids=["float16", "bfloat16", "float32"])
def dtype(request):
    return request.param


@pytest.fixture(params=PUBLIC_SPECS)
def spec(request):
    """Runs the test for each public op."""
    return PUBLIC_SPECS[request.param]


@pytest.fixture(params=ALL_SPECS)
def any_spec(request):
    """Runs the test for each op, the private ones too."""
    return ALL_SPECS[request.param]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def pytest_addoption(parser):
    parser.addoption("--family", choices=list(FAMILIES), help="run one family's folder, and its ops' shared tests")


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _belongs_to(family, item):
    op = _parameters(item).get("spec") or _parameters(item).get("any_spec")
    return item.path.parent.name == family or any(op == spec.name for spec in FAMILIES[family])


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    if family := config.getoption("family"):
        items[:] = [item for item in items if _belongs_to(family, item)]
    for item in items:
        if "cuda" in item.fixturenames or "cuda" in map(_parameters(item).get, ("device", "engine_device")):
            item.add_marker(pytest.mark.gpu)
            item.add_marker(pytest.mark.skipif(bool(NO_GPU), reason=NO_GPU))


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.getreports("passed") + terminalreporter.getreports("failed")
    counts = [count for report in reports for name, count in report.user_properties if name == "cases"]
    if counts:
        terminalreporter.write_line(f"samebits: {sum(counts)} drawn cases passed, over {len(counts)} properties")


def pytest_report_header():
    gpu = NO_GPU or torch.cuda.get_device_name()
    return f"samebits: CPU {samebits.cpu_isa()}; CUDA build {samebits.built_architectures()}; GPU: {gpu}"
