"""Every kernel, on valid inputs and on garbage. `make sanitize-gpu` runs this file under compute-sanitizer.

For the sanitizer's sake, every input is an allocation of its own, and so is each output of the valid call, which also
starts uninitialised. Later calls write between canaries.
"""

import pytest
import torch
from torch.utils._pytree import tree_map_only

import samebits
from host_calls import CPU, run_on, surrounded
from op_routes import written_names
from record import op_calls
from support import assert_same_bits

CANARY_BYTES = 1024
PLANNED = ("schedule", "kernel_name", "workspace")  # chosen for one device


def garbage(shape, dtype, far=False):
    """Any bits, for floats. Integers are extreme, of any magnitude, or small; if `far`, none names a place."""
    if dtype.is_floating_point:
        return torch.randint(256, (*shape, dtype.itemsize), dtype=torch.uint8).view(dtype)[..., 0]
    info = torch.iinfo(dtype)
    extremes = [info.min, info.min + 1, info.max, info.max - 1, -1, 2**28, -(2**28), 2**31 - 1, -(2**31), 2**32 + 1]
    extremes = torch.tensor([value for value in extremes if info.min <= value <= info.max])
    kinds = [
        extremes[torch.randint(len(extremes), shape)],
        torch.randint(info.min, info.max, shape) >> torch.randint(info.bits, shape),
        torch.randint(-3, 400, shape) >> torch.randint(7, shape),
    ]
    values = torch.stack(kinds).gather(0, torch.randint(len(kinds), (1, *shape)))[0]
    return (values.where((values < 0) | (values > 2**20), ~values.abs()) if far else values).to(dtype)


def between_canaries(op, arguments):
    def guard(tensor):
        return surrounded(tensor, tensor.shape, tensor.stride(), CANARY_BYTES // tensor.element_size())

    written = written_names(op) & set(arguments) - {"workspace"}
    return arguments | {name: tree_map_only(torch.Tensor, guard, arguments[name]) for name in written}


def spoilable(spec, call):
    """The indices, and the values that steer a kernel: by what it picks, or by a NaN that makes it run again."""
    tensors = {name: value for name, value in call.arguments.items() if torch.is_tensor(value) and not value.is_meta}
    return {name: t for name, t in tensors.items() if t.dtype in (torch.int32, torch.int64) or name in spec.steering}


def garbage_like(spec, tensor, index_dtype, far=False):
    either_width = spec.is_public and not tensor.is_floating_point()
    return garbage(tensor.shape, index_dtype if either_width else tensor.dtype, far)


def assert_near_the_cpus(results, spec, call):
    """Accuracy has its own tests. This shows a result that is wrong only while a sanitizer changes the timing."""
    unplanned = {name: value for name, value in call.arguments.items() if name not in PLANNED}
    for got, want in zip(results, run_on(CPU, spec.op, unplanned), strict=True):
        if got.is_floating_point() and got.element_size() > 1:
            torch.testing.assert_close(got, want, atol=0.05, rtol=0.02, equal_nan=True, msg=f"{call.name}: {{}}".format)
        else:
            assert_same_bits(got, want, call.name)


def check_call(device, spec, call):
    def run(changes, watch_inputs=False):
        arguments = between_canaries(spec.op, call.arguments | changes)
        return run_on(device, spec.op, arguments, watch_inputs, workspace_canary=CANARY_BYTES)

    valid, tensors = run_on(device, spec.op, call.arguments), spoilable(spec, call)
    assert_same_bits(run({}, watch_inputs=True), valid, f"between canaries: {call.name}")

    for argument, tensor in tensors.items():
        # A write that is sent to a real page may spoil another sequence.
        far = argument in ("slots", "block_table") and "attention" not in spec.name
        narrow = torch.rand(()) < 0.5 and (tensor.double().abs() < 2**31).all()
        spoiled = garbage_like(spec, tensor, torch.int32 if narrow else torch.int64, far)
        if len(tensor) == 1 or argument in call.across_sequences:
            run({argument: spoiled})
            continue
        spoiled[::2] = tensor[::2]
        got, want = (list(map(call.of_even_sequences, each)) for each in (run({argument: spoiled}), valid))
        assert_same_bits(got, want, f"beside garbage in {argument}: {call.name}")

    if len(tensors) > 1:
        for dtype in (torch.int32, torch.int64):
            run({name: garbage_like(spec, tensor, dtype) for name, tensor in tensors.items()}, watch_inputs=True)
    if device != CPU and not call.wild:
        assert_near_the_cpus(valid, spec, call)


@pytest.mark.parametrize("device", ["cpu", "cuda"])  # not the fixture: tensors are made on the CPU
@pytest.mark.slow
def test_garbage_stays_in_its_own_sequence_and_tensors(device, any_spec, dtype, monkeypatch):
    monkeypatch.delenv("SAMEBITS_CHECK", raising=False)
    for call in op_calls(any_spec, torch.device(device), dtype):
        check_call(torch.device(device), any_spec, call)


@pytest.mark.parametrize("victim", ["out", "x"])
def test_a_stray_write_is_seen(monkeypatch, victim):
    def faulty(**arguments):
        tensor = arguments[victim]
        tensor.as_strided((1,), (1,), tensor.storage_offset() + tensor.numel() - (victim == "x")).fill_(7)

    arguments = between_canaries(torch.ops.samebits.rmsnorm.default, {"out": torch.ones(4, 9), "x": torch.ones(4, 9)})
    monkeypatch.setattr(samebits, "rmsnorm", faulty)
    with pytest.raises(AssertionError, match=f"rmsnorm made a stray write near {victim}"):
        run_on(CPU, "rmsnorm", arguments, watch_inputs=True)


@pytest.mark.parametrize("place", [-1, 64])
def test_a_write_beside_the_workspace_is_seen(monkeypatch, place):
    def faulty(workspace):
        workspace.as_strided((1,), (1,), workspace.storage_offset() + place).fill_(7)

    monkeypatch.setattr(samebits, "attention", faulty)
    with pytest.raises(AssertionError, match="attention made a stray write near workspace"):
        run_on(CPU, "attention", {"workspace": torch.empty(64, dtype=torch.uint8)}, workspace_canary=CANARY_BYTES)
