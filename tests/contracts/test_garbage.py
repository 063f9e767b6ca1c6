"""Every kernel, on valid inputs and on garbage. `make sanitize-gpu` runs this file under compute-sanitizer.

For the sanitizer's sake, every input is an allocation of its own, and so is each output of the valid call, which also
starts uninitialised. Later calls write between canaries.
"""

import zlib

import pytest
import torch
from torch.utils._pytree import tree_map_only

import samebits
from host_calls import CPU, run_on, surrounded, written_names
from kernel_calls import CALLS
from support import assert_same_bits

# Values that steer a kernel, as indices do: through what it picks, or by a NaN that makes it take a second pass.
STEERING_FLOATS = ("q", "hidden", "logits", "temperature", "top_p")
CANARY_BYTES = 1024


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

    written = written_names(op) & set(arguments)
    return arguments | {name: tree_map_only(torch.Tensor, guard, arguments[name]) for name in written}


def spoilable(call):
    tensors = {name: value for name, value in call.arguments.items() if isinstance(value, torch.Tensor)}
    indices = {name for name, tensor in tensors.items() if tensor.dtype in (torch.int32, torch.int64)}
    return {
        name: value for name, value in tensors.items() if name in (*indices, *STEERING_FLOATS) and not value.is_meta
    }


def garbage_like(call, tensor, index_dtype, far=False):
    either_width = call.op in samebits.__all__ and not tensor.is_floating_point()
    return garbage(tensor.shape, index_dtype if either_width else tensor.dtype, far)


def make(name, device):
    torch.default_generator.manual_seed(zlib.crc32(name.encode()))
    return CALLS[name](device=device)


def assert_near_the_cpus(results, name):
    """Accuracy has its own tests. This shows a result that is wrong only while a sanitizer changes the timing."""
    call = make(name, CPU)
    for got, want in zip(results, run_on(CPU, call.op, call.arguments), strict=True):
        if got.is_floating_point() and got.element_size() > 1:
            torch.testing.assert_close(got, want, atol=0.05, rtol=0.02, equal_nan=True)
        else:
            assert_same_bits(got, want)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("device", ["cpu", "cuda"])  # not the fixture: tensors are made on the CPU
def test_garbage_stays_in_its_own_sequence_and_tensors(device, name, monkeypatch):
    def run(changes, watch_inputs=False):
        return run_on(device, call.op, between_canaries(call.op, call.arguments | changes), watch_inputs)

    monkeypatch.delenv("SAMEBITS_CHECK", raising=False)
    device = torch.device(device)
    call = make(name, device)
    valid, tensors = run_on(device, call.op, call.arguments), spoilable(call)
    assert_same_bits(run({}, watch_inputs=True), valid, "between canaries")

    for argument, tensor in tensors.items():
        # A write that is sent to a real page may spoil another sequence.
        far = argument in ("slots", "block_table") and "attention" not in call.op
        spoiled = garbage_like(call, tensor, torch.int64 if torch.rand(()) < 0.5 else torch.int32, far)
        if len(tensor) == 1 or argument in call.across_sequences:
            run({argument: spoiled})
            continue
        spoiled[::2] = tensor[::2]
        got, want = (list(map(call.of_even_sequences, each)) for each in (run({argument: spoiled}), valid))
        assert_same_bits(got, want, f"beside garbage in {argument}")

    if len(tensors) > 1:
        for dtype in (torch.int32, torch.int64):
            run(
                {argument: garbage_like(call, tensor, dtype) for argument, tensor in tensors.items()}, watch_inputs=True
            )
    if device != CPU:
        assert_near_the_cpus(valid, name)


@pytest.mark.parametrize("victim", ["out", "x"])
def test_a_stray_write_is_seen(monkeypatch, victim):
    def faulty(**arguments):
        tensor = arguments[victim]
        tensor.as_strided((1,), (1,), tensor.storage_offset() + tensor.numel() - (victim == "x")).fill_(7)

    call = make("rmsnorm-float16-1027", CPU)
    monkeypatch.setattr(samebits, "rmsnorm", faulty)
    with pytest.raises(AssertionError, match=f"rmsnorm made a stray write near {victim}"):
        run_on(CPU, call.op, between_canaries(call.op, call.arguments), watch_inputs=True)
