"""Every argument of every op, spoiled in every way that the host can see. test_refusals.py holds the messages."""

import re

import pytest
import torch
from torch.utils._pytree import tree_map_only

from op_routes import for_op, tensors_in, written_names
from samebits.check.inputs import Inputs
from support import assert_same_bits


class Routes:
    """One call, as the wrapper takes it and as the op does. Both hold the same tensors."""

    def __init__(self, spec, arguments, own=None):
        self.spec, self.arguments, self.own = spec, arguments, own or for_op(spec, arguments)

    def through_op(self):
        self.spec.op(**self.own)

    def through_wrapper(self):
        self.spec.wrapper(**self.arguments)

    def tensor(self, name):
        """Of a list, the last part."""
        return tensors_in(self.own[name])[-1]

    def names(self):
        return [name for name, value in self.own.items() if tensors_in(value)]

    def _replaced(self, new):
        swapped = tree_map_only(torch.Tensor, lambda t: new.get(id(t), t), (self.arguments, self.own))
        return Routes(self.spec, *swapped)

    def spoiled(self, name, change):
        return self._replaced({id(self.tensor(name)): change(self.tensor(name))})

    def copy(self):
        return self._replaced({id(tensor): tensor.clone() for tensor in tensors_in(self.own)})

    def results(self):
        return tensors_in(self.own | {"workspace": None})

    def assert_refused(self, words, routes=(through_op, through_wrapper)):
        """With nothing written, and nothing marked as written."""
        tensors = [tensor.detach() for tensor in tensors_in(self.own) if not tensor.is_meta]
        before, versions = [tensor.clone() for tensor in tensors], [tensor._version for tensor in tensors]
        for route in routes:
            with pytest.raises(RuntimeError, match=rf"^{self.spec.name}: (.*\W)?{re.escape(users_name(words))}\b"):
                route(self)
        assert_same_bits(tensors, before, f"after a bad {words}")
        assert [tensor._version for tensor in tensors] == versions


DIFFERENTIABLE = {
    "embed",
    "rmsnorm",
    "add_rmsnorm",
    "gated_silu",
    "gated_gelu",
    "gated_sigmoid",
    "tanh",
    "head_linear",
    "causal_conv",
    "gated_delta",
    "rope",
    "linear",
    "attention",
    "log_probs",
    "route",
    "experts",
}


def users_name(name):
    """Messages use the wrapper's names."""
    return "kernel" if name == "kernel_name" else name if "row_offsets" in name else name.removeprefix("row_")


def good_calls(spec):
    return [Routes(spec, arguments) for arguments in spec.in_full(Inputs(torch.get_default_device(), torch.float16))]


def tensor_arguments(spec):
    """Each good call with each of its tensors' names. Afterwards the call still gives the bits that it gave before."""
    for good in good_calls(spec):
        first, last = good.copy(), good.copy()
        first.through_op()
        yield from ((good, name) for name in good.names())
        last.through_wrapper()
        assert_same_bits(first.results(), last.results())


def blank(like, shape=None, dtype=None):
    """Zeros, made as bytes because torch cannot fill every dtype."""
    shape, dtype = like.shape if shape is None else torch.Size(shape), dtype or like.dtype
    return torch.zeros(shape.numel() * dtype.itemsize, dtype=torch.uint8).view(dtype).view(shape)


def test_the_spec_covers_every_argument(spec):
    passed = {name for good in good_calls(spec) for name in good.names() if not good.tensor(name).is_meta}
    for argument in spec.op._schema.arguments:
        if "Tensor" in str(argument.type):
            assert argument.name in passed
        elif str(argument.type) != "bool":
            assert users_name(argument.name) in spec.bad_options


SPOILERS = {
    "float64": lambda tensor: blank(tensor, dtype=torch.float64),
    "int16": lambda tensor: blank(tensor, dtype=torch.int16),
    "one more dimension": lambda tensor: blank(tensor, (5, *tensor.shape)),
    "no dimensions": lambda tensor: blank(tensor, ()),
}


@pytest.mark.parametrize("spoiler", SPOILERS)
def test_a_tensor_of_the_wrong_kind(device, spec, spoiler):
    for good, name in tensor_arguments(spec):
        if spoiler == "no dimensions" and name.endswith("scale") and name != "up_scale":
            continue  # one element is a scale for all
        # Where any number of dimensions will do, the error names the next argument, whose shape then disagrees.
        any_rank = "dimension" in spoiler and name in spec.any_rank
        good.spoiled(name, SPOILERS[spoiler]).assert_refused("needs" if any_rank else name)


@pytest.mark.parametrize("rank", [9, 60])
def test_too_many_dimensions(device, spec, rank):
    for good, name in tensor_arguments(spec):
        spoiled = good.spoiled(name, lambda tensor: tensor[(None,) * (rank - tensor.ndim)])
        spoiled.assert_refused(f"{name} needs at most 8 dimensions, got {rank}", [Routes.through_op])


def test_a_last_stride_of_2_is_refused_by_name_or_changes_no_bit(device, spec):
    """Rows of data need stride 1. Indices, scales and other entries for each row may have any."""

    def spread(tensor):
        return blank(tensor, (*tensor.shape, 2))[..., 0].copy_(tensor)

    for good, name in tensor_arguments(spec):
        wanted, got = good.copy(), good.copy().spoiled(name, spread)
        wanted.through_op()
        try:
            got.through_op()
        except RuntimeError:
            got.assert_refused(f"{name} needs stride 1")
        else:
            assert_same_bits(got.results(), wanted.results(), name)


def test_an_output_that_overlaps(device, spec):
    """Itself, and then each other tensor. The overlap is partial, which no op that works in place allows."""
    for good, name in tensor_arguments(spec):
        if name not in written_names(spec.op):
            continue
        good.spoiled(name, lambda t: t.as_strided(t.shape, [0] * t.ndim)).assert_refused(name)
        for other in set(good.names()) - {name}:
            shared = torch.zeros(16 + max(good.tensor(each).nbytes for each in (name, other)), dtype=torch.uint8)

            def within(start, shared=shared):
                return lambda tensor: shared[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)

            smaller, larger = sorted((name, other), key=lambda each: good.tensor(each).nbytes)
            start = 16 if good.tensor(larger).nbytes > 16 else 0
            good.spoiled(larger, within(0)).spoiled(smaller, within(start)).assert_refused(other, [Routes.through_op])


def test_a_tensor_on_another_device(cuda, spec):
    for good, name in tensor_arguments(spec):
        good.spoiled(name, torch.Tensor.cpu).assert_refused(name)


def test_a_tensor_that_requires_gradients(spec):
    """These calls pass their outputs, which is refused by name where an op has gradients."""
    for good, name in tensor_arguments(spec):
        if good.tensor(name).is_floating_point() and name != "next_weight":  # which changes no result
            spoiled = good.copy().spoiled(name, lambda tensor: tensor.clone().requires_grad_())
            words = (
                "requires grad"
                if spec.name in DIFFERENTIABLE
                else f"{'out' if name == 'log_probs' else name} requires grad"
            )
            spoiled.assert_refused(words, [Routes.through_wrapper])
            with torch.no_grad():
                spoiled.through_wrapper()


def test_a_bad_option(device, spec):
    good = good_calls(spec)[0]
    for name, values in spec.bad_options.items():
        for value in values:
            Routes(spec, good.arguments | {name: value}).assert_refused(name)
    good.through_wrapper()
