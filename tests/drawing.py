"""What the property tests share: how many cases run, and how sizes and layouts are drawn.

SAMEBITS_TEST_CASES is the number of cases for each backend, over all the properties. SAMEBITS_TEST_SEED picks them.
Hypothesis draws the shapes and options; the values come from torch's generator on the CPU, with a drawn seed.
"""

import math
import os
import random

import hypothesis
import pytest
import torch
from hypothesis import Phase
from hypothesis import strategies as st
from torch.utils._pytree import tree_map_only

from host_calls import surrounded

CASES = int(os.environ.get("SAMEBITS_TEST_CASES", "600"))
SEED = int(os.environ.get("SAMEBITS_TEST_SEED", "0"))


class Draw:
    """Every draw has a name, under which Hypothesis reports it for a case that fails."""

    def __init__(self, data):
        self._data = data
        seed = self.integer("seed", 0, 2**20) + (SEED << 21)
        torch.default_generator.manual_seed(seed)
        self.rng = random.Random(seed)

    def integer(self, name, least, most):
        return self._data.draw(st.integers(least, most), label=name)

    def choice(self, name, *values):
        return self._data.draw(st.sampled_from(values), label=name)

    def flag(self, name):
        return self._data.draw(st.booleans(), label=name)

    def size(self, name, least, most):
        """Small, beside a power of two, or anywhere."""
        most = max(least, most)
        edges = [size for bit in range(21) for size in (2**bit - 1, 2**bit, 2**bit + 1) if least <= size <= most]
        kinds = [st.integers(least, min(least + 8, most)), st.sampled_from(edges or [least]), st.integers(least, most)]
        return self._data.draw(st.one_of(*kinds, st.integers((least + most) // 2, most)), label=name)

    def dtype(self):
        return self.choice("dtype", torch.bfloat16, torch.float16, torch.float32)

    def part(self, name, count):
        """A slice of `count` things that is not empty."""
        first = self.integer(f"first of the {name}", 0, count - 1)
        return slice(first, first + self.size(f"number of the {name}", 1, count - first))

    def options(self, **makers):
        """About a third of the options, each with what its maker returns."""
        return {name: make() for name, make in makers.items() if self.choice(f"with {name}", False, False, True)}

    def layout(self, arguments, aligned=None):
        """The same call with other strides for every tensor, and either width for every index tensor."""
        aligned = self.flag("aligned") if aligned is None else aligned
        return {
            name: tree_map_only(torch.Tensor, lambda tensor, name=name: self._relaid(name, tensor, aligned), value)
            for name, value in arguments.items()
        }

    def _relaid(self, name, tensor, aligned):
        is_index = tensor.dtype in (torch.int32, torch.int64) and name != "out"
        if is_index and torch.equal(tensor, tensor.int()):
            tensor = tensor.to(self.rng.choice([torch.int32, torch.int64]))
        unit = 16 // tensor.element_size() if aligned or self.rng.random() < 0.3 else 1
        axes = list(range(tensor.ndim))
        last = [] if is_index else axes[-1:]
        strides, stride = [0] * tensor.ndim, self.rng.randint(1, 3) if is_index else 1
        for axis in last + self.rng.sample(axes[: len(axes) - len(last)], len(axes) - len(last)):
            strides[axis] = stride
            stride = (math.ceil(stride * max(tensor.shape[axis], 1) / unit) + self.rng.randint(0, 2)) * unit
        return surrounded(tensor, tensor.shape, strides, unit * self.rng.randint(1, 3))


def drawn(percent):
    """Makes `check(draw, device)` a test on each backend, with this share of the cases."""

    def decorate(check):
        @pytest.mark.parametrize("device", ["cpu", "cuda"])  # not the fixture: tensors are made on the CPU
        def test(device, record_property):
            passed = 0

            # Shrinking can take minutes, and after a fault on a GPU every later call fails too.
            @hypothesis.settings(
                max_examples=math.ceil(CASES * percent / 100), deadline=None, database=None, report_multiple_bugs=False,
                phases=[Phase.generate] + [Phase.shrink] * (device == "cpu"),
                suppress_health_check=[hypothesis.HealthCheck.too_slow],
            )  # fmt: skip
            @hypothesis.seed(f"{check.__name__} {SEED}")
            @hypothesis.given(st.data())
            def run(data):
                nonlocal passed
                check(Draw(data), torch.device(device))
                passed += 1

            try:
                run()
            finally:
                record_property("cases", passed)

        return test

    return decorate
