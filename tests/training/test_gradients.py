"""Every differentiable op: the bits of inference forward, and torch's accuracy backward."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional

import samebits
from samebits import reference
from samebits.ops.gradients import attention as attention_gradients
from samebits.ops.gradients import define
from samebits.ops.gradients import log_probs as log_probs_gradients
from support import assert_same_bits, ints, misaligned


def normal(*shapes):
    return [torch.randn(shape) for shape in shapes]


def plain_rmsnorm(x, weight, offset=0):
    wide = torch.promote_types(x.dtype, torch.float32)
    return functional.rms_norm(x.to(wide), weight.shape, weight.to(wide) + offset, 1e-3).to(x.dtype)


def plain_log_probs(logits, ids, temperature):
    every = (logits.to(torch.promote_types(logits.dtype, torch.float32)) / temperature).log_softmax(-1)
    return every.gather(-1, ids.clamp(min=0)) * (ids >= 0)


def plain_attention(q, k, v, sinks=None, *, seq_lens=None, key_starts=None, row_offsets=None, **options):
    """Eager attention in the inputs' dtype, with a mask for each sequence."""
    heads, out = q.shape[1], q.new_zeros(*q.shape[:3], v.shape[3])
    k, v = (each.repeat_interleave(heads // k.shape[1], 1) for each in (k, v))
    for number in range(len(k)):
        b, rows = (number, range(q.shape[2])) if row_offsets is None else (0, range(*row_offsets[number : number + 2]))
        end = k.shape[2] if seq_lens is None else int(seq_lens[number])
        keys = slice(0 if key_starts is None else max(int(key_starts[number]), 0), end)
        past = torch.arange(end)[keys] - torch.arange(end - len(rows), end)[:, None]
        scores = q[b, :, rows.start : rows.stop] @ k[number, :, keys].mT * options.get("scale", q.shape[3] ** -0.5)
        if cap := options.get("softcap"):
            scores = cap * (scores / cap).tanh()
        if (slopes := options.get("alibi_slopes")) is not None:
            scores = (scores + slopes.expand(len(k), -1)[number, :, None, None] * past).to(q.dtype)
        ahead = 0 if options.get("causal", True) else options.get("window_right", end + len(rows))
        seen = (past <= ahead) & (past > -options.get("window", end + 1))
        sink = (q.new_full((heads,), -3e4) if sinks is None else sinks)[:, None, None].expand(-1, len(rows), 1)
        weights = torch.cat([scores.masked_fill(~seen, -torch.inf), sink], 2).softmax(2)[..., :-1]
        out[b, :, rows.start : rows.stop] = weights @ v[number, :, keys]
    return out


def attention_case(batch=3, rows=70, keys=70, size=64, values=None, sinks=False, **options):
    options = {name: torch.tensor(each) if isinstance(each, list) else each for name, each in options.items()}
    q = (1 if "row_offsets" in options else batch, 4, rows, size)
    inputs = normal(q, (batch, 2, keys, size), (batch, 2, keys, values or size), *[(4,)] * sinks)
    for number, end in enumerate(options.get("seq_lens", ())):  # dead slots may hold anything
        inputs[1][number, :, end:] = inputs[2][number, :, end:] = torch.nan

    def ours(q, k, v, sinks=None):
        return samebits.attention(q, k, v, sinks=sinks, **options)

    return inputs, ours, partial(plain_attention, **options)


def embed_case():
    ids = ints([[3, 3, 0, -1], [3, 11, 10, 7]])

    def plain(table):
        return functional.embedding(ids.clamp(0, 10), table) * 2.5 * ((ids >= 0) & (ids < 11))[..., None]

    return normal((11, 24)), partial(samebits.embed, ids=ids, scale=2.5), plain


def add_rmsnorm_case():
    """Twice, since the second call overwrites the residual that the first one normalised."""

    def ours(residual, x, weight):
        first = samebits.add_rmsnorm(residual := residual.clone(), x, weight, 1e-3)
        return torch.cat([samebits.add_rmsnorm(residual, first, weight, 1e-3), residual])

    def plain(residual, x, weight):
        residual = residual + x + plain_rmsnorm(residual + x, weight)
        return torch.cat([plain_rmsnorm(residual, weight), residual])

    return normal((9, 72), (9, 72), (72,)), ours, plain


def rope_case(positions, pairs, **options):
    arguments = {"positions": ints(positions), "inv_freq": 100 ** -torch.rand(pairs), **options}
    return normal((2, 3, 4, 32)), partial(samebits.rope, **arguments), partial(reference.rope, **arguments)


def log_probs_case(per_row):
    ids, heat = torch.randint(-20, 301, (3, 5, 4)), torch.rand(3, 5) + 0.5 if per_row else 1.0
    plain = partial(plain_log_probs, ids=ids, temperature=heat[..., None] if per_row else heat)
    return normal((3, 5, 301)), partial(samebits.log_probs, ids=ids, temperature=heat), plain


def head_case():
    ids = torch.randint(-9, 83, (2, 19))
    x, weight, bias = normal((2, 19, 40), (83, 40), (83,))
    return (
        [x, weight / 4, bias],
        lambda x, weight, bias: samebits.linear_log_probs(x, weight, ids, bias, temperature=0.7),
        lambda *inputs: plain_log_probs(functional.linear(*inputs), ids[..., None], 0.7)[..., 0],
    )


def route_case(**options):
    def weights(route, logits):
        return route(logits, 4, **options)[1]

    return normal((3, 7, 16)), partial(weights, samebits.route), partial(weights, reference.route)


def experts_case(**options):
    ids = torch.randint(-1, 4, (2, 19, 3))  # the last expert gets no row
    inputs = normal((2, 19, 40), (2, 19, 3), (5, 24, 40), (5, 24, 40), (5, 40, 24), (5, 24), (5, 24), (5, 40))

    def ours(x, weights, *tensors):
        biases = dict(zip(("gate_bias", "up_bias", "down_bias"), tensors[3:], strict=True))
        return samebits.experts(x, ids, weights.float(), *tensors[:3], **biases, **options)

    def plain(x, weights, gate, up, down, *biases):
        total = 0
        for expert in range(5):
            gates, ups = (
                functional.linear(x, each[expert], bias[expert]) for each, bias in zip((gate, up), biases, strict=False)
            )
            if options.get("activation") == "clamped":
                inner = (ups.clamp(-7, 7) + 1) * (gates := gates.clamp(max=7)) * (1.702 * gates).sigmoid()
            else:
                inner = ups * (functional.gelu(gates, approximate="tanh") if options else functional.silu(gates))
            share = (weights * (ids == expert)).sum(-1, keepdim=True)
            total = total + share * functional.linear(inner, down[expert], biases[2][expert])
        return total

    return inputs, ours, plain


def conv_case(row_offsets):
    options = {"row_offsets": row_offsets and ints(row_offsets)}
    inputs = normal((1 if row_offsets else 2, 21, 40), (40, 4))
    return inputs, partial(samebits.causal_conv, **options), partial(samebits.reference.causal_conv, **options)


def delta_case(row_offsets):
    batch, options = 1 if row_offsets else 2, {"row_offsets": row_offsets and ints(row_offsets)}

    def call(op, *inputs):
        return op(*inputs[:5], a_log=inputs[5], dt_bias=inputs[6], **options)

    inputs = normal(*[(batch, 2, 71, 16)] * 2, (batch, 4, 71, 12), *[(batch, 4, 71)] * 2, (4,), (4,))
    inputs[5] -= 3
    return inputs, partial(call, samebits.gated_delta), partial(call, samebits.reference.gated_delta)


CASES = {
    "route": route_case,
    "route unnormalised": partial(route_case, normalize=False),
    "route sigmoid": partial(route_case, scoring="sigmoid", groups=4, top_groups=2, scale=2.5),
    "experts": experts_case,
    "experts gelu": partial(experts_case, activation="gelu"),
    "experts clamped": partial(experts_case, activation="clamped"),
    "embed": embed_case,
    "rmsnorm": lambda: (normal((2, 9, 72), (72,)), partial(samebits.rmsnorm, eps=1e-3), plain_rmsnorm),
    "rmsnorm offset": lambda: (
        normal((9, 33), (33,)),
        partial(samebits.rmsnorm, eps=1e-3, weight_offset=1.0),
        partial(plain_rmsnorm, offset=1),
    ),
    "add_rmsnorm": add_rmsnorm_case,
    "gated_silu": lambda: (normal((5, 77), (5, 77)), samebits.gated_silu, lambda a, b: functional.silu(a) * b),
    "gated_gelu": lambda: (
        normal((5, 77), (5, 77)),
        samebits.gated_gelu,
        lambda a, b: functional.gelu(a, approximate="tanh") * b,
    ),
    "gated_sigmoid": lambda: (normal((5, 77), (5, 77)), samebits.gated_sigmoid, lambda a, b: a.sigmoid() * b),
    "gated_sigmoid of a row": lambda: (normal((9, 1), (9, 77)), samebits.gated_sigmoid, lambda a, b: a.sigmoid() * b),
    "tanh": lambda: (normal((5, 77)), samebits.tanh, torch.tanh),
    "head_linear": lambda: (
        normal((9, 3, 40), (3, 24, 40)),
        samebits.head_linear,
        partial(torch.einsum, "rhk,hnk->rhn"),
    ),
    "causal_conv": partial(conv_case, None),
    "causal_conv ragged": partial(conv_case, [2, 3, 3, 9, 19]),
    "gated_delta": partial(delta_case, None),
    "gated_delta ragged": partial(delta_case, [2, 3, 3, 64, 69]),
    "rope": partial(rope_case, [0, 9], 16),
    "rope options": partial(rope_case, [[5, 1, 0, 30], [2, 2, 7, 8]], 12, interleaved=True, attention_factor=1.3),
    "linear": lambda: (normal((2, 21, 72), (50, 72), (50,)), samebits.linear, functional.linear),
    "linear of one row": lambda: (normal((72,), (50, 72)), samebits.linear, functional.linear),
    "log_probs": partial(log_probs_case, False),
    "log_probs temperatures": partial(log_probs_case, True),
    "linear_log_probs": head_case,
    "attention": partial(attention_case, rows=300, keys=300, size=128),
    "attention window": partial(attention_case, batch=1, rows=300, keys=310, window=21, scale=0.2),
    "attention padded": partial(attention_case, seq_lens=[70, 70, 70], key_starts=[0, 33, 70], size=24),
    "attention cached": partial(
        attention_case, rows=5, keys=200, seq_lens=[3, 200, 77], key_starts=[-4, 150, 0], sinks=True
    ),
    "attention ragged": partial(attention_case, row_offsets=[2, 30, 30, 66], seq_lens=[41, 9, 36], size=256),
    "attention both ways": partial(attention_case, causal=False, seq_lens=[70, 11, 0], sinks=True),
    "attention band": partial(attention_case, causal=False, window=9, window_right=4),
    "attention softcap": partial(attention_case, softcap=1.5, values=40),
    "attention alibi": partial(
        attention_case, alibi_slopes=[[0.1, 0.2, 0, 0.05], [0.3] * 4], batch=2, seq_lens=[70, 60]
    ),
    "attention odd size": partial(attention_case, size=13),
}


@pytest.fixture(params=CASES)
def case(request, device, dtype, monkeypatch):
    for name in ("_GPU_ROWS", "_CPU_ROWS"):
        monkeypatch.setattr(log_probs_gradients, name, 8)
    inputs, ours, plain = CASES[request.param]()
    return [each.to(dtype) for each in inputs], ours, plain


def result_and_gradients(function, inputs, wanted=None):
    inputs = [each.detach().requires_grad_(wanted in (None, number)) for number, each in enumerate(inputs)]
    result = function(*inputs)
    grad = torch.arange(result.numel()).view(result.shape).mul(1.7).sin().bfloat16().to(result.dtype)
    return result, torch.autograd.grad(result, [each for each in inputs if each.requires_grad], grad)


@pytest.fixture
def deterministic(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_gradients_are_as_accurate_as_torchs(case, dtype):
    inputs, ours, plain = case
    result, gradients = result_and_gradients(ours, inputs)
    assert_same_bits(result.detach(), ours(*inputs))
    assert result.is_contiguous()
    _, exact = result_and_gradients(plain, [each.double() for each in inputs])
    for got, want, torchs in zip(gradients, exact, result_and_gradients(plain, inputs)[1], strict=True):
        allowed = 1e-5 * want.norm() if dtype == torch.float32 else 2 * (torchs - want).norm()
        assert (got - want).norm() <= allowed
        assert got.dtype == dtype


@pytest.mark.usefixtures("deterministic")
def test_gradients_repeat_whichever_inputs_need_them(case):
    inputs, ours, _ = case
    _, every = result_and_gradients(ours, inputs)
    for number, want in enumerate(every):
        assert_same_bits(result_and_gradients(ours, inputs, number)[1], [want])


@pytest.mark.usefixtures("deterministic")
def test_a_long_attention_repeats(cuda):
    inputs, ours, _ = attention_case(batch=1, rows=4096, keys=4096)
    first, *others = (result_and_gradients(ours, [each.bfloat16() for each in inputs])[1] for _ in range(4))
    assert_same_bits(others, [first] * 3)


@pytest.mark.parametrize("name", [name for name in CASES if "attention" in name or "norm" in name or "rope" in name])
def test_views_and_a_broadcast_gradient(device, name):
    inputs, ours, _ = CASES[name]()
    dense = [each.bfloat16().requires_grad_() for each in inputs]
    views = [misaligned(each.detach()).requires_grad_() for each in dense]
    want = torch.autograd.grad(result := ours(*dense), dense, torch.ones_like(result))
    torch.testing.assert_close(torch.autograd.grad(ours(*views).sum(), views), want, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("window", [None, 7])
def test_packed_texts_have_their_own_bits_and_gradients(device, dtype, window):
    inputs = [each.to(dtype) for each in normal((2, 4, 50, 32), (2, 2, 50, 32), (2, 2, 50, 32))]
    bounds = torch.tensor([0, 1, 37, 50, 59, 100, 100, 100], device="cpu")

    def packed(*qkv):
        return attention_gradients.attention(*qkv, *[None] * 4, bounds, None, None, True, window, None, None, None)[0]

    def apart(*qkv):
        texts = zip(*(torch.cat(each.unbind(), 1)[None].tensor_split(bounds[1:5], 2) for each in qkv), strict=True)
        return (
            torch.cat([samebits.attention(*text, window=window) for text in texts], 2)[0]
            .transpose(0, 1)
            .unflatten(0, (2, 50))
        )

    (got, gradients), (want, wanted) = (result_and_gradients(each, inputs) for each in (packed, apart))
    assert_same_bits(got.detach(), want.detach())
    torch.testing.assert_close(gradients, wanted, atol=4 * torch.finfo(dtype).eps, rtol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_opcheck(device, name, monkeypatch):
    """Of each differentiable op, with the arguments that its wrapper gives it."""
    monkeypatch.setattr(define, "_REAL", ())
    calls = []

    class Recording(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if getattr(function, "namespace", None) == "samebits_autograd":
                calls.append((function, args))
            return function(*args, **kwargs or {})

    inputs, ours, _ = CASES[name]()
    with Recording():
        ours(*(each.nan_to_num().requires_grad_() for each in inputs))
    op, args = calls[0]
    leaves = [each.detach().requires_grad_(each.requires_grad) if torch.is_tensor(each) else each for each in args]
    assert set(torch.library.opcheck(op, leaves).values()) == {"SUCCESS"}


def test_a_head_has_the_bits_of_the_two_ops_and_never_holds_all_the_logits(device):
    x, weight = (each.bfloat16().requires_grad_() for each in normal((3000, 16), (500, 16)))
    ids, sizes = torch.randint(0, 500, (3000,)), []

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(log_probs_gradients, "_logits", lambda *a: (sizes.append(len(a[0])), samebits.linear(*a))[1])
        with torch.autograd.graph.saved_tensors_hooks(lambda t: (sizes.append(t.numel() // 500), t)[1], lambda t: t):
            got = samebits.linear_log_probs(x, weight, ids)
        got.sum().backward()
    assert max(sizes) <= 1024
    assert_same_bits(got.detach(), samebits.log_probs(samebits.linear(x, weight), ids).detach())


def test_a_quantised_weight_passes_gradients_to_the_rows(device):
    x, weight = torch.randn(5, 128).half(), samebits.quantize(torch.randn(64, 128).half(), "int4")
    got, want = (
        result_and_gradients(partial(samebits.linear, weight=each), [x]) for each in (weight, weight.dequantize())
    )
    assert_same_bits([got[0].detach(), *got[1]], [samebits.linear(x, weight), *want[1]])


def test_what_has_no_gradient_is_refused_by_name():
    q, x, wanting = (each.requires_grad_() for each in normal((1, 2, 3, 8), (4, 8), (4,)))
    attend, k = partial(samebits.attention, q, q, q), q.detach().to(torch.float8_e4m3fn)
    refusals = {
        "block_table": partial(attend, block_table=ints([[0]])),
        "parents": partial(attend, parents=ints([[-1, 0, 1]])),
        "return_lse": partial(attend, return_lse=True),
        "alibi_slopes": partial(attend, alibi_slopes=wanting[:2]),
        "a float8 k_cache": partial(samebits.attention, q, k, k),
        "mode": partial(samebits.linear, x, x, mode="gemm"),
        "out": partial(samebits.gated_silu, x, x, out=torch.empty(4, 8)),
        "inv_freq": partial(samebits.rope, q, ints([0]), wanting),
        "temperature": partial(samebits.log_probs, x, ints([0] * 4), temperature=wanting),
    }
    for name, call in refusals.items():
        with pytest.raises(RuntimeError, match=f": {name} .*no backward pass"):
            call()
    with pytest.raises(RuntimeError, match="differentiate twice"):
        torch.autograd.grad(samebits.gated_silu(x, x).sum(), x, create_graph=True)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        samebits.gated_silu(forward_ad.make_dual(x.detach(), x.detach()), x.detach())
