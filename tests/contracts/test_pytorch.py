"""Every op under each of PyTorch's ways to run it: the same results, and the same writes, as an eager call."""

import inspect
import re
from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import samebits
from op_routes import for_op, tensors_in, written_names
from samebits.check.inputs import Inputs
from samebits.check.spec import Size
from samebits.check.specs import PUBLIC_SPECS
from support import assert_same_bits, capture, halves, ints

SIZES = [Size(2, 11, 77), Size(2, 13, 203), Size(2, 5, 1031)]  # rows and keys that equal no other size


class Calls(torch.nn.Module):
    """Calls some ops' wrappers. Their tensors are its input, and their other arguments are constants."""

    def __init__(self, *ops):
        super().__init__()
        self.source = Inputs(torch.get_default_device(), torch.float16)
        self.constants = {op: self._arguments(op, SIZES[0], tensors=False) for op in ops}

    def _arguments(self, op, size, tensors):
        example = PUBLIC_SPECS[op].example(self.source, size)
        return {name: value for name, value in example.items() if torch.is_tensor(value) == tensors}

    def inputs(self, size=SIZES[0]):
        """Other values at each call."""
        return {op: self._arguments(op, size, tensors=True) for op in self.constants}

    def forward(self, inputs):
        results = [getattr(samebits, op)(**inputs[op], **constants) for op, constants in self.constants.items()]
        return [tuple(result) if isinstance(result, tuple) else result for result in results if result is not None]

    def check(self, run, inputs):
        copies = tree_map(torch.clone, inputs)
        assert_same_bits(tree_leaves((run(inputs), inputs)), tree_leaves((self(copies), copies)))


@pytest.fixture
def compiler():
    torch.compiler.reset()
    counters.clear()


@pytest.mark.slow
def test_opcheck(device, spec):
    arguments = for_op(spec, spec.example(Inputs(device, torch.float16), SIZES[0]))
    arguments = tree_map_only(torch.Tensor, lambda t: torch.zeros_like(t, device=device) if t.is_meta else t, arguments)
    assert set(torch.library.opcheck(spec.op, tuple(arguments.values())).values()) == {"SUCCESS"}


def test_inference_mode(device, spec):
    calls = Calls(spec.name)
    calls.check(torch.inference_mode()(calls), calls.inputs())
    with torch.inference_mode():
        calls.check(calls, calls.inputs())


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_what_an_op_writes_gets_a_new_version_and_nothing_else_does(device, spec, mode):
    for arguments in spec.in_full(Inputs(device, torch.float16)):
        own = for_op(spec, arguments)
        tensors = [(name, tensor) for name, value in own.items() for tensor in tensors_in(value)]
        for call in (partial(spec.wrapper, **arguments), partial(spec.op, **own)):
            before = [(tensor._version, tensor.shape, tensor.stride()) for _, tensor in tensors]
            with mode():
                call()
            for (name, tensor), (version, *layout) in zip(tensors, before, strict=True):
                assert (tensor._version > version) == (name in written_names(spec.op)), name
                assert [tensor.shape, tensor.stride()] == layout


@pytest.mark.parametrize(
    "overwrite",
    [
        lambda x: samebits.rmsnorm(x, torch.ones(8), out=x),
        lambda x: samebits.linear(torch.ones(1, 8), torch.ones(8, 8), mode="gemm", out=x),
        lambda x: samebits.kv_write(x[None, None], torch.ones(1, 1, 1, 8), *torch.ones(2, 1, 1, 1, 8), ints([0])),
    ],
    ids=["rmsnorm", "torch's linear", "kv_write to a view"],
)
def test_backward_notices_a_saved_tensor_that_was_overwritten(device, overwrite):
    x = torch.full((1, 8), 3.0)
    loss = (torch.ones(8, requires_grad=True) * x).sum()
    overwrite(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_op_computes_what_its_reference_does(device, spec):
    """Each family tests its accuracy. This holds the two to one meaning, with the same arguments."""
    ours = spec.example(Inputs(device, torch.float16), SIZES[0])
    plain = {name: value for name, value in ours.items() if name in inspect.signature(spec.reference).parameters}
    plain = tree_map_only(torch.Tensor, torch.clone, plain)
    results = tensors_in(spec.wrapper(**ours)), tensors_in(spec.reference(**plain))
    pairs = [*zip(*results, strict=True), *((ours[name], plain[name]) for name in written_names(spec.op) & set(plain))]
    assert pairs
    for got, want in pairs:
        torch.testing.assert_close(got.double(), want.double(), atol=0.02, rtol=0.01)


@pytest.mark.slow
def test_export_with_dynamic_lengths(device, tmp_path):
    calls = Calls(*PUBLIC_SPECS)
    dynamic = tree_map(lambda tensor: [torch.export.Dim.AUTO] * tensor.ndim, calls.inputs())
    program = torch.export.export(calls, (calls.inputs(),), dynamic_shapes=(dynamic,))
    assert set(re.findall(r"samebits\.(\w+)\.default", program.graph_module.code)) == set(PUBLIC_SPECS)
    torch.export.save(program, tmp_path / "calls.pt2")
    for form in (torch.export.load(tmp_path / "calls.pt2"), program.run_decompositions({})):
        module = form.module()
        for sizes in SIZES:
            calls.check(module, calls.inputs(sizes))


def compiled_without_copies(calls, inputs, **options):
    """Compiles and runs once. The code must hold the ops alone: any kernel of the compiler's own would be a copy."""
    compiled = torch.compile(calls, fullgraph=True, **options)
    _, sources = run_and_get_code(calls.check, compiled, inputs)
    assert set(re.findall(r"torch\.ops\.samebits\.(\w+)\.default\(", sources[-1])) == set(PUBLIC_SPECS)
    assert not re.findall(r"\w+_fused_\w+|\.copy_\(", sources[-1])
    return compiled


@pytest.mark.slow
def test_one_compiled_graph_serves_every_length(compiler):
    calls = Calls(*PUBLIC_SPECS)
    compiled = compiled_without_copies(calls, calls.inputs(), dynamic=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        for sizes in SIZES[1:]:
            calls.check(compiled, calls.inputs(sizes))


@pytest.mark.slow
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


@pytest.mark.slow
def test_reduce_overhead(device, compiler):
    calls = Calls(*PUBLIC_SPECS)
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


def test_graph_capture(cuda, spec):
    calls, results = Calls(spec.name), []
    inputs = calls.inputs()
    graph = capture(lambda: results.extend(calls(inputs)))

    def replay(_):
        graph.replay()
        return results

    for _ in range(2):
        tree_map(torch.Tensor.copy_, inputs, calls.inputs())
        calls.check(replay, inputs)
