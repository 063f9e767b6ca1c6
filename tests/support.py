"""Comparisons and inputs that the tests share."""

import re

import pytest
import torch

import samebits
from samebits.check.inputs import INTEGER_OF_SIZE

if not torch.cuda.is_available():
    NO_GPU = "torch sees no CUDA device"
elif not samebits.built_architectures():
    NO_GPU = "samebits was built without CUDA"
else:
    NO_GPU = ""

NAN, INF = float("nan"), float("inf")
INSTRUCTION_SETS = samebits.cpu_isas()


def bits(tensor):
    return tensor.view(INTEGER_OF_SIZE[tensor.element_size()])


def assert_same_bits(got, want, what=""):
    """Compares as integers, so that NaN equals itself and -0 differs from +0. Takes tensors or tuples of them."""
    if isinstance(got, tuple | list):
        for one, other in zip(got, want, strict=True):
            assert_same_bits(one, other, what)
        return
    assert (got.shape, got.dtype) == (want.shape, want.dtype), what
    differing = int((bits(got) != bits(want)).sum())
    assert differing == 0, f"{differing} of {got.numel()} elements differ in bits {what}"


def assert_accurate(got, exact, from_torch):
    """The accuracy promise, against the float64 result `exact`.

    float32: under 1e-5 of the result's norm. 16 bits: twice the error of torch's own op, plus one rounding step.
    """
    assert (got.shape, exact.dtype) == (exact.shape, torch.float64)
    if got.numel() == 0:
        return
    error = got.double() - exact
    if got.dtype == torch.float32:
        assert error.norm() <= 1e-5 * exact.norm()
        return
    info = torch.finfo(got.dtype)
    rounding_step = info.eps * exact.abs().clamp(min=info.tiny).log2().floor().exp2()
    assert (error.abs() - rounding_step).max() <= 2 * (from_torch.double() - exact).abs().max()


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


def halves(*shape):
    return torch.randn(shape).half()


def misaligned(tensor):
    """The same values in a view whose rows start one element off, with poison all around them."""
    *leading, width = tensor.shape
    buffer = torch.empty((*leading, width + 3), dtype=tensor.dtype, device=tensor.device)
    bits(buffer).fill_(-1 if tensor.element_size() > 1 else 255)
    return buffer[..., 1 : width + 1].copy_(tensor)


def capture(call):
    """A CUDA graph of one call."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph


def check_refused(good_arguments, op, change, message):
    arguments = good_arguments(op)
    arguments |= change(arguments)
    tensors = [value for value in arguments.values() if isinstance(value, torch.Tensor)]
    before = [tensor.clone() for tensor in tensors]
    for function in (getattr(samebits, op), getattr(torch.ops.samebits, op)):
        with pytest.raises(RuntimeError, match=re.escape(f"{op}: {message}")):
            function(**arguments)
    assert_same_bits(tensors, before)
    getattr(samebits, op)(**good_arguments(op))
    return arguments
