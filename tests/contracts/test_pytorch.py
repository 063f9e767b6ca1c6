"""Every op under each of PyTorch's ways to run it: the same results, and the same writes, as an eager call."""

import re

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import samebits
from op_calls import CALLS, OP_NAMES, halves
from support import assert_same_bits, capture, ints

SIZES = [(11, 77), (13, 203), (5, 1031)]  # rows and keys that equal no other size


class Calls(torch.nn.Module):
    """Calls some ops' wrappers. Their tensors are its input, and their other arguments are constants."""

    def __init__(self, *ops):
        super().__init__()
        self.constants = {op: self._arguments(op, SIZES[0], tensors=False) for op in ops}

    @staticmethod
    def _arguments(op, sizes, tensors):
        return {name: value for name, value in CALLS[op](*sizes).items() if torch.is_tensor(value) == tensors}

    def inputs(self, sizes=SIZES[0]):
        return {op: self._arguments(op, sizes, tensors=True) for op in self.constants}

    def forward(self, inputs):
        results = [getattr(samebits, op)(**inputs[op], **constants) for op, constants in self.constants.items()]
        return [tuple(result) if isinstance(result, tuple) else result for result in results if result is not None]

    def check(self, run, inputs):
        copies = tree_map(torch.clone, inputs)
        assert_same_bits(tree_leaves((run(inputs), inputs)), tree_leaves((self(copies), copies)))


class LastOp(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "samebits":
            self.call = op, args, kwargs
        return op(*args, **(kwargs or {}))


@pytest.fixture
def compiler():
    torch.compiler.reset()
    counters.clear()


@pytest.mark.parametrize("op", OP_NAMES)
def test_opcheck(device, op):
    calls = Calls(op)
    with LastOp() as seen:
        calls(calls.inputs())
    assert seen.call[0] is getattr(torch.ops.samebits, op).default
    assert set(torch.library.opcheck(*seen.call).values()) == {"SUCCESS"}


@pytest.mark.parametrize("op", OP_NAMES)
def test_inference_mode(device, op):
    calls = Calls(op)
    calls.check(torch.inference_mode()(calls), calls.inputs())
    with torch.inference_mode():
        calls.check(calls, calls.inputs())


def test_export_with_dynamic_lengths(device, tmp_path):
    calls = Calls(*OP_NAMES)
    dynamic = tree_map(lambda tensor: [torch.export.Dim.AUTO] * tensor.ndim, calls.inputs())
    program = torch.export.export(calls, (calls.inputs(),), dynamic_shapes=(dynamic,))
    assert set(re.findall(r"samebits\.(\w+)\.default", program.graph_module.code)) == set(OP_NAMES)
    torch.export.save(program, tmp_path / "calls.pt2")
    for form in (torch.export.load(tmp_path / "calls.pt2"), program.run_decompositions({})):
        module = form.module()
        for sizes in SIZES:
            calls.check(module, calls.inputs(sizes))


def compiled_without_copies(calls, inputs, **options):
    """Compiles and runs once. The code must hold the ops alone: any kernel of the compiler's own would be a copy."""
    compiled = torch.compile(calls, fullgraph=True, **options)
    _, sources = run_and_get_code(calls.check, compiled, inputs)
    assert set(re.findall(r"torch\.ops\.samebits\.(\w+)\.default\(", sources[-1])) == set(OP_NAMES)
    assert not re.findall(r"\w+_fused_\w+|\.copy_\(", sources[-1])
    return compiled


def test_one_compiled_graph_serves_every_length(compiler):
    calls = Calls(*OP_NAMES)
    compiled = compiled_without_copies(calls, calls.inputs(), dynamic=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        for sizes in SIZES[1:]:
            calls.check(compiled, calls.inputs(sizes))


def test_compiled_writes_to_views_and_in_place(compiler):
    """One projection's slices are rotated where they are, and go into one layer of a tokens-first cache."""

    def step(qkv, cache, positions, seq_lens, inv_freq):
        q, k, v = qkv.transpose(1, 2).split([4, 2, 2], 1)
        k_cache, v_cache = cache[1].transpose(2, 3)
        for x in (q, k):
            samebits.rope(x, positions, inv_freq, out=x)
        samebits.kv_write(k_cache, v_cache, k, v, positions)
        return samebits.attention(q, k_cache, v_cache, seq_lens)

    inputs = halves(2, 3, 8, 16), halves(2, 2, 2, 4099, 2, 16), ints([7, 4000]), ints([10, 4003]), torch.rand(8)
    copies = tree_map(torch.clone, inputs)
    got, [code] = run_and_get_code(torch.compile(step, fullgraph=True), *inputs)
    assert_same_bits((got, *inputs), (step(*copies), *copies))
    assert not [line for line in code.splitlines() if "empty_strided" in line and re.search(r"4099|\d{6}", line)]


def test_reduce_overhead(device, compiler):
    calls = Calls(*OP_NAMES)
    inputs = calls.inputs()
    tree_map(torch._dynamo.mark_static_address, inputs)  # or a graph could not write to them
    compiled = compiled_without_copies(calls, inputs, mode="reduce-overhead")
    for _ in range(3):  # to record, and to replay
        tree_map(torch.Tensor.copy_, inputs, calls.inputs())
        torch.compiler.cudagraph_mark_step_begin()
        calls.check(compiled, inputs)
    if device.type == "cuda":
        assert not counters["inductor"]["cudagraph_skips"]
        assert torch._inductor.cudagraph_trees.get_manager(torch.cuda.current_device()).roots


@pytest.mark.parametrize("op", OP_NAMES)
def test_graph_capture(cuda, op):
    calls, results = Calls(op), []
    inputs = calls.inputs()
    graph = capture(lambda: results.extend(calls(inputs)))

    def replay(_):
        graph.replay()
        return results

    for _ in range(2):
        tree_map(torch.Tensor.copy_, inputs, calls.inputs())
        calls.check(replay, inputs)
