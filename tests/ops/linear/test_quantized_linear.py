"""`linear` of a `QuantizedWeight` has the bits of `linear` of its `dequantize()`."""

import itertools

import pytest
import torch

import samebits
from cards import H100, changed
from samebits import QuantizedWeight, linear, quantize
from samebits.check import layouts
from samebits.check.specs import PUBLIC_SPECS
from samebits.ops.packing import FLOAT8
from support import assert_same_bits, capture, halves, misaligned

SCHEMES = [
    *({"format": "int4", "group_size": size, "zero_points": has} for size in (32, 64, 128) for has in (True, False)),
    *({"format": "float8", "scale_per": per} for per in ("block", "output", "tensor")),
]
each_scheme = pytest.mark.parametrize("scheme", SCHEMES, ids=lambda scheme: "-".join(map(str, scheme.values())))
each_format = pytest.mark.parametrize("form", ["int4", "float8"])


@pytest.fixture(params=[torch.float16, torch.bfloat16], ids=["float16", "bfloat16"])
def dtype(request):
    return request.param


def uneven(outputs, inputs, dtype):
    """Neighbouring rows and groups have scales far apart, so that a wrong one would show."""
    return (torch.randn(outputs, inputs) * torch.rand(outputs, 1) * (1 + torch.arange(inputs) // 32 % 5)).to(dtype)


def assert_as_dense(x, weight, bias=None):
    assert_same_bits(linear(x, weight, bias), linear(x, weight.dequantize(), bias), f"for {list(x.shape)} and {weight}")


@each_scheme
def test_every_row_count(device, dtype, scheme):
    weight, bias = quantize(uneven(150, 1096, dtype), **scheme), torch.randn(150).to(dtype)
    x = torch.randn(1000 if device.type == "cuda" else 70, 1096).to(dtype)
    want = linear(x, weight.dequantize(), bias)
    for rows in (*range(1, 301), 777, 1000) if device.type == "cuda" else (*range(1, 18), 33, 70):
        assert_same_bits(linear(x[:rows], weight, bias), want[:rows], f"with {rows} rows")


@each_scheme
def test_odd_sizes(device, dtype, scheme):
    for outputs, inputs in itertools.product((0, 1, 65, 130), (0, 1, 8, 33, 64, 136, 577)):
        weight = quantize(uneven(outputs, inputs, dtype), **scheme)
        for rows in (0, 1, 21):
            assert_as_dense(torch.randn(rows, inputs).to(dtype), weight, torch.randn(outputs).to(dtype))


@pytest.mark.parametrize("scheme", SCHEMES[:6], ids=lambda scheme: "-".join(map(str, scheme.values())))
def test_constant_int4_weights_at_the_few_rows_of_a_draft(cuda, dtype, scheme):
    """Slices that are empty, end inside a step or start inside a group; blocks of one fragment, and of many rounds."""
    for outputs, inputs in [(1, 64), (141, 576), (2130, 1344), (4301, 5184), (6500, 4096), (80_001, 448), (70, 28_672)]:
        weight, bias = quantize(uneven(outputs, inputs, dtype) / 16, **scheme), torch.randn(outputs).to(dtype)
        x = torch.randn(3, inputs + 8).to(dtype)[:, 8:]
        want = linear(x, weight.dequantize(), bias)
        for rows in (1, 2, 3):
            assert_same_bits(linear(x[:rows], weight, bias, constant_weight=True), want[:rows], f"for {weight}")


def assert_every_value_arrives(weight):
    """One-hot rows read each weight back. Their size moves the products into and out of the subnormal range."""
    inputs = weight.shape[1]
    for size in (1.0, 2.0**-9, 2.0**12):
        x = torch.eye(inputs, dtype=weight.dtype) * size
        want = linear(x, weight.dequantize())
        for rows in (1, 16, inputs):
            assert_same_bits(
                torch.cat([linear(part, weight) for part in x.split(rows)]), want, f"{rows} rows of {size}"
            )
    assert want.count_nonzero() > want.numel() / 4


def scales_of(dtype):
    """Of both signs, with every bit in use, from subnormal to as large as a code of 15 allows."""
    info = torch.finfo(dtype)
    return [0, info.tiny * info.eps, -37 * info.tiny * info.eps, info.tiny * 0.7, 0.0123, -1 / 3, 1.999, info.max / 16]


@pytest.mark.parametrize("has_zero_points", [True, False])
def test_every_int4_code_with_every_zero_point(device, dtype, has_zero_points):
    scales = torch.tensor(scales_of(dtype)).to(dtype).repeat_interleave(16)[:, None].expand(-1, 2)
    codes, zeros = (torch.arange(64) + torch.arange(128)[:, None]) % 16, torch.arange(256).view(2, 128).T % 16
    weight = QuantizedWeight.from_int4(codes, scales, zeros if has_zero_points else None, group_size=32)
    assert_every_value_arrives(weight)


def test_every_finite_float8_code(device, dtype):
    codes = torch.arange(256)
    codes = codes.where(codes % 128 != 127, 0).byte().expand(8, -1).view(FLOAT8)
    assert_every_value_arrives(QuantizedWeight.from_float8(codes, torch.tensor(scales_of(dtype)) / 30, dtype))


@each_format
def test_subnormal_results(device, dtype, form):
    small = torch.finfo(dtype).tiny ** 0.5 / 8
    x, weight = (torch.randn(20, 200) * small).to(dtype), quantize((torch.randn(70, 200) * small).to(dtype), form)
    for rows in (1, 20):
        assert_as_dense(x[:rows], weight)


@each_format
def test_infinities_do_not_meet_the_padding(device, dtype, form):
    """What lies past a row of `x` is NaN, and the row itself may overflow."""
    weight, x = quantize(uneven(70, 40, dtype), form), torch.full((20, 64), torch.nan, dtype=dtype)[:, :40]
    x.copy_(torch.randn(20, 40))[1, -1] = torch.inf
    for rows in (2, 20):
        assert linear(x[:rows], weight)[0].isfinite().all()
        assert_as_dense(x[:rows], weight)


@each_format
@pytest.mark.parametrize("view", [misaligned, layouts.with_gaps, layouts.transposed])
def test_layouts(device, dtype, form, view):
    weight, bias = quantize(uneven(72, 264, dtype), form), torch.randn(72).to(dtype)
    for leading in ((), (3,), (2, 3), (2, 3, 7)):
        x, out = torch.randn(*leading, 264).to(dtype), view(torch.zeros(*leading, 72, dtype=dtype))
        assert linear(view(x), weight, view(bias), out=out) is out
        assert_same_bits(out, linear(x, weight.dequantize(), bias))


@pytest.mark.parametrize("options", [{"format": "int4"}, {"format": "float8", "scale_per": "output"}], ids=str)
def test_a_subset_of_the_outputs(device, dtype, options):
    weight, x = uneven(300, 520, dtype), torch.randn(40, 520).to(dtype)
    whole = linear(x, quantize(weight, **options))
    for outputs in (slice(77, 78), slice(5, 140), torch.randperm(300)[:70]):
        for rows in (1, 40):
            assert_same_bits(linear(x[:rows], quantize(weight[outputs], **options)), whole[:rows, outputs])


def test_a_quantised_next_weight_changes_nothing(device):
    x, dense = halves(2, 64), halves(8, 64)
    weight = quantize(dense, "int4")
    assert_same_bits(linear(x, dense, next_weight=weight), linear(x, dense))
    assert_same_bits(linear(x, weight, next_weight=dense), linear(x, weight))


def test_refusals(device):
    weight = quantize(halves(8, 60), "float8")
    for x in (halves(2, 61), halves(2, 60).bfloat16(), halves(2, 60).float(), halves(1)[0]):
        with pytest.raises(RuntimeError, match=r"linear: x needs the weight's dtype float16 and shape \[..., 60\]"):
            linear(x, weight)
    with pytest.raises(RuntimeError, match=r"out needs shape \[2, 8\], got \[2, 9\]"):
        linear(halves(2, 60), weight, out=halves(2, 9))
    with pytest.raises(TypeError, match="linear: x needs to be a tensor, got QuantizedWeight"):
        linear(weight, halves(2, 60))
    for arguments in ({"weight": weight}, {"weight": weight.dequantize(), "schedule": "cpu"}):
        with pytest.raises(ValueError, match="needs mode='fixed', got 'gemm'"):
            linear(halves(2, 60), mode="gemm", **arguments)


class Layer(torch.nn.Module):
    """Has one quantised matrix of its own, and is given another."""

    def __init__(self, form):
        super().__init__()
        self.weight = quantize(halves(72, 136), form)

    def forward(self, x, other):
        return linear(linear(x, self.weight), other)


@pytest.mark.slow
@each_format
def test_compile_and_export(device, form, tmp_path):
    torch.compiler.reset()
    layer, example = Layer(form), (halves(5, 136), quantize(halves(40, 72), form))
    sizes = torch.export.ShapesCollection()
    sizes[example[0]] = {0: torch.export.Dim.DYNAMIC}
    torch.export.save(torch.export.export(layer, example, dynamic_shapes=sizes), tmp_path / "layer.pt2")
    for run in (torch.compile(layer, fullgraph=True), torch.export.load(tmp_path / "layer.pt2").module()):
        for rows in (5, 33):
            x, other = halves(rows, 136), quantize(halves(40, 72), form)
            assert_same_bits(run(x, other), layer(x, other))


@each_format
def test_a_graph_needs_no_memory_for_the_weights(cuda, form):
    weight, x, out = quantize(halves(2048, 2048), form), halves(256, 2048), halves(256, 2048)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    linear(x, weight, out=out)
    assert torch.cuda.max_memory_allocated() == before
    graph = capture(lambda: linear(x, weight, out=out))
    x.copy_(halves(256, 2048))
    graph.replay()
    assert_same_bits(out, linear(x, weight.dequantize()))


@pytest.mark.parametrize("form", [None, "int4", "float8"])
@pytest.mark.slow
def test_the_specs_calls_force_every_kernel_and_keep_their_names(form):
    """test_kernel_coverage.py shows this on an H100. Here it shows without one."""
    spec, hopper = PUBLIC_SPECS["quantized_linear" if form else "linear"], changed(H100, architectures="9.0")
    problem = {"quantize": form, "device": hopper}

    def instance(size, schedule):
        plan = samebits.plan_linear(*size, schedule=schedule, **problem)
        if plan.kernel == "resident":
            return plan.kernel, plan.tile_rows
        return plan.kernel, plan.tile_rows, plan.tile_outputs if plan.kernel == "few_rows" else None

    calls = list(spec.calls_for(hopper, torch.bfloat16))
    forced = {
        instance(map(int, call.name.partition(",")[0].split(" x ")), call.arguments["schedule"])
        for call in calls
        if "schedule" in call.arguments and (form or "") in call.name
    }
    sizes = [(rows, 8, 64) for rows in range(1, 300, 7)]
    assert forced == {instance(size, name) for size in sizes for name in samebits.linear_schedules(*size, **problem)}
    without_wgmma = spec.calls_for(changed(hopper, shared_bytes=99 << 10), torch.bfloat16)
    assert [call.name for call in without_wgmma] == [call.name for call in calls]
    assert len({call.name for call in calls}) == len(calls)
