"""`flash_attn_varlen_func` and `flash_attn_func`, against float64 and against the bits of `attention`."""

import inspect
import itertools
import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import samebits
from attention_cases import FLOAT8
from flash_reference import plain_attention
from samebits.integrations.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from support import INF, NAN, assert_accurate, assert_same_bits, capture, ints

HEADS, KV_HEADS, DIM, PAGE, CAPACITY = 6, 2, 48, 16, 160
# Rows and keys: a prompt, a decode step, no rows, a verify pass, more rows than keys, and no keys.
MIX = [(70, 70), (1, 131), (0, 9), (5, 150), (4, 2), (2, 0)]
LAYOUTS = ["packed", "packed with gaps", "padded", "paged", "paged by offsets"]


def sequences(dtype, sizes=MIX, value_dim=DIM, cache_dtype=None):
    def keys(count, width):
        return torch.randn(count, KV_HEADS, width).to(cache_dtype or dtype)

    return [(torch.randn(n, HEADS, DIM).to(dtype), keys(count, DIM), keys(count, value_dim)) for n, count in sizes]


def offsets_of(tensors):
    return ints([0, *itertools.accumulate(map(len, tensors))])


def call_of(batch, layout="packed"):
    """Slots that the call does not use hold NaN."""

    def padded(tensor, slots):
        return torch.cat([tensor.float(), torch.full((slots - len(tensor), *tensor.shape[1:]), NAN)]).to(tensor.dtype)

    qs, ks, vs = zip(*batch, strict=True)
    call, lens = {"q": torch.cat(qs), "cu_seqlens_q": offsets_of(qs)}, {"seqused_k": offsets_of(ks).diff()}
    if layout == "packed":
        return call | {"k": torch.cat(ks), "v": torch.cat(vs), "cu_seqlens_k": offsets_of(ks)}
    k, v = (torch.stack([padded(each, CAPACITY) for each in side]) for side in (ks, vs))
    if layout == "padded":
        return call | lens | {"k": k, "v": v}
    if layout == "packed with gaps":
        return call | lens | {"k": k.flatten(0, 1), "v": v.flatten(0, 1), "cu_seqlens_k": offsets_of(k)}
    order = torch.randperm(len(batch) * CAPACITY // PAGE)
    call |= {name: side.view(-1, PAGE, *side.shape[2:])[order] for name, side in (("k", k), ("v", v))}
    call["block_table"] = order.argsort().view(len(batch), -1).int()
    return call | (lens if layout == "paged" else {"cu_seqlens_k": offsets_of(ks)})


def attention_alone(batch, **options):
    """Each sequence in a call of its own, joined in FlashAttention's layout."""
    views = ([each.transpose(0, 1)[None] for each in tensors] for tensors in batch)
    outs, lses = zip(*(samebits.attention(*each, return_lse=True, **options) for each in views), strict=True)
    lse = torch.cat(lses, 2)[0]
    return torch.cat(outs, 2)[0].transpose(0, 1), lse.masked_fill(lse == -INF, INF)


def assert_means(out, lse, inputs, **options):
    exact = plain_attention(*(each.double() for each in inputs), **options)
    assert_accurate(out, exact[0], plain_attention(*inputs, **options)[0])
    torch.testing.assert_close(lse.double(), exact[1], atol=1e-4 if out.dtype == torch.float32 else 2e-2, rtol=0)


def test_the_positional_arguments_are_flash_attention_2s():
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return {each.name: each.default for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD}

    shared = [
        ("dropout_p", 0.0), ("softmax_scale", None), ("causal", False), ("window_size", (-1, -1)), ("softcap", 0.0),
        ("alibi_slopes", None), ("deterministic", False), ("return_attn_probs", False),
    ]  # fmt: skip
    batched, varlen = positional(flash_attn_func), positional(flash_attn_varlen_func)
    assert list(batched.items())[3:] == shared
    assert list(varlen.items())[7:] == [*shared, ("block_table", None)]
    assert list(varlen)[:7] == [*list(batched)[:3], "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"]


@pytest.mark.parametrize("window_size", [(-1, -1), (0, 0), (4, -1), (-1, 1), (66, 3)], ids=str)
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("alibi", [None, (HEADS,), (len(MIX), HEADS)], ids=str)
def test_accuracy(device, dtype, window_size, causal, alibi):
    batch, slopes = sequences(dtype, value_dim=32), alibi and torch.rand(alibi) / 3
    options = {"causal": causal, "window_size": window_size}
    options |= {"softcap": 2.0, "softmax_scale": 0.3} if alibi == (HEADS,) else {}
    out, lse = flash_attn_varlen_func(**call_of(batch), alibi_slopes=slopes, return_softmax_lse=True, **options)
    assert out.is_contiguous()
    counts = [rows for rows, _ in MIX]
    for b, (inputs, *got) in enumerate(zip(batch, out.split(counts), lse.split(counts, 1), strict=True)):
        own = None if slopes is None else slopes.expand(len(MIX), -1)[b]
        assert_means(*got, inputs, slopes=own, **options)
        alone = flash_attn_func(*(each[None] for each in inputs), alibi_slopes=own, return_softmax_lse=True, **options)
        assert_same_bits([each[0] for each in alone], got, f"sequence {b} alone")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("value_dim", [DIM, 32, 72])
def test_every_layout_has_the_bits_of_attention(device, dtype, layout, value_dim):
    batch, sinks = sequences(dtype, value_dim=value_dim), torch.randn(HEADS).to(dtype)
    for theirs, ours in [
        ({"window_size": None}, {"causal": False}),
        ({"causal": True}, {}),
        ({"window_size": [20, 0], "s_aux": sinks, "softcap": 3.0}, {"window": 21, "sinks": sinks, "softcap": 3.0}),
    ]:
        got = flash_attn_varlen_func(**call_of(batch, layout), return_softmax_lse=True, **theirs)
        assert_same_bits(got, attention_alone(batch, **ours))


@pytest.mark.parametrize("layout", ["packed", "paged"])
def test_float8_keys_take_their_descales(device, layout):
    batch, k_scale, v_scale = sequences(torch.bfloat16, cache_dtype=FLOAT8), torch.rand(KV_HEADS), torch.tensor(0.3)
    descales = {"k_descale": k_scale.expand(len(MIX), -1), "v_descale": v_scale.expand(len(MIX), KV_HEADS)}
    want = attention_alone(batch, k_scale=k_scale, v_scale=v_scale)[0]
    assert_same_bits(flash_attn_varlen_func(**call_of(batch, layout), causal=True, **descales), want)
    alone = flash_attn_func(*(each[None] for each in batch[0]), causal=True, k_descale=k_scale[None], v_descale=v_scale)
    assert_same_bits(alone[0], want[:70])


def test_a_call_as_vllm_makes_it(device):
    """Its rows are padded past the last sequence, and it passes descales whatever the cache's dtype."""
    batch = sequences(torch.bfloat16)
    call, want = call_of(batch, "paged"), attention_alone(batch)[0]
    call["q"] = torch.cat([call["q"], call["q"][:3]])
    out = torch.full_like(call["q"], NAN)
    descales = {f"{name}_descale": torch.tensor(2.0).expand(len(MIX), KV_HEADS) for name in "qkv"}
    got = flash_attn_varlen_func(
        **call, **descales, out=out, max_seqlen_q=70, max_seqlen_k=150, softmax_scale=DIM**-0.5, causal=True,
        alibi_slopes=None, window_size=None, softcap=0, scheduler_metadata=ints([1]), fa_version=3, num_splits=8,
        s_aux=None, q_v=None, cp_world_size=1, cp_rank=0, mask_mod=None, dynamic_causal=None,
    )  # fmt: skip
    assert got is out
    assert_same_bits(out, torch.cat([want, torch.zeros_like(want[:3])]))


def test_alibi_on_both_sides_counts_a_sink_once_and_leaves_other_rows_zero(device):
    q, v = torch.zeros(5, 1, 1), torch.ones(3, 1, 1)
    options = {"alibi_slopes": torch.zeros(1), "s_aux": torch.zeros(1)}
    out = flash_attn_varlen_func(q, v, v, ints([1, 4]), ints([0, 3]), **options)
    torch.testing.assert_close(out.flatten(), torch.tensor([0, 0.75, 0.75, 0.75, 0]))


def test_a_batch_has_the_bits_of_the_other_interfaces(device, dtype):
    q, (k, v) = torch.randn(3, 7, HEADS, 2 * DIM).to(dtype)[..., ::2], torch.randn(2, 3, 90, KV_HEADS, DIM).to(dtype)
    out, lse, probabilities = flash_attn_func(q, k, v, 0.0, None, True, (-1, -1), 0.0, None, True, True)
    want = samebits.attention(*(each.contiguous().transpose(1, 2) for each in (q, k, v)), return_lse=True)
    assert_same_bits([out.transpose(1, 2), lse], want)
    assert probabilities.numel() == 0
    options = {"alibi_slopes": torch.rand(3, HEADS), "return_softmax_lse": True}
    assert_same_bits(flash_attn_func(q, k, v, **options), flash_attn_with_kvcache(q, k, v, **options))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_keys_and_values_are_not_copied(device, layout):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.samebits.attention.default:
                seen.extend(each.data_ptr() for each in args[2:4])
            return op(*args, **kwargs or {})

    call, seen = call_of(sequences(torch.float16), layout), []
    with Watch():
        flash_attn_varlen_func(**call)
    assert seen == [call["k"].data_ptr(), call["v"].data_ptr()]


@pytest.mark.parametrize("rows", [0, 2])
@pytest.mark.parametrize("slopes", [False, True])
def test_no_sequences(device, rows, slopes):
    q, k = torch.ones(rows, 2, 8), torch.ones(0, 2, 8)
    out = flash_attn_varlen_func(q, k, k, ints([0]), ints([0]), alibi_slopes=torch.ones(2) if slopes else None)
    assert_same_bits(out, torch.zeros_like(q))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("alibi", [False, True])
def test_one_graph_serves_every_mix(cuda, layout, alibi):
    call, later = (call_of(sequences(torch.float16, mix), layout) for mix in (MIX, MIX[::-1]))
    options = {"return_softmax_lse": True} | ({"alibi_slopes": torch.rand(6, HEADS)} if alibi else {"causal": True})
    want, results = flash_attn_varlen_func(**later, **options), []
    graph = capture(lambda: results.append(flash_attn_varlen_func(**call, **options)))
    for name, tensor in call.items():
        tensor.copy_(later[name])
    graph.replay()
    assert_same_bits(results[0], want)


@pytest.mark.parametrize("layout", ["packed", "paged"])
def test_a_compiled_call_checks_its_offsets_each_time(device, layout):
    torch.compiler.reset()
    compiled = torch.compile(flash_attn_varlen_func, fullgraph=True, backend="aot_eager")
    call = call_of(sequences(torch.float32), layout) | {"window_size": [9, 0], "num_splits": 1}
    assert_same_bits(compiled(**call), flash_attn_varlen_func(**call))
    with pytest.raises(RuntimeError, match="cu_seqlens_q needs values up to 82, got 83"):
        compiled(**call | {"cu_seqlens_q": call["cu_seqlens_q"] + 1})


def good_call(**changes):
    """Two sequences, of 1 and 2 rows over 3 and 5 packed keys."""
    call = {"q": torch.ones(3, 4, 16), "k": torch.ones(8, 2, 16), "v": torch.ones(8, 2, 16)}
    return (
        call
        | {"cu_seqlens_q": ints([0, 1, 3]), "cu_seqlens_k": ints([0, 3, 8]), "out": torch.zeros(3, 4, 16)}
        | changes
    )


def pages(table=((0, -1), (1, 2)), **changes):
    return dict.fromkeys("kv", torch.ones(3, 4, 2, 16)) | {"block_table": ints(table)} | changes


def float8(**changes):
    return dict.fromkeys("kv", torch.ones(8, 2, 16).to(FLOAT8)) | changes


BAD_CALLS = {
    "does not serve dropout_p": lambda: {"dropout_p": 0.1},
    "does not serve seqused_q": lambda: {"seqused_q": ints([1, 1])},
    "does not serve attention_chunk": lambda: {"attention_chunk": 4},
    "does not serve cp_world_size": lambda: {"cp_world_size": 2},
    "does not serve mask_mod": lambda: {"mask_mod": max},
    "does not serve a float8 q": lambda: float8(q=torch.ones(3, 4, 16).to(FLOAT8)),
    "q_descale needs to be None": lambda: float8(q_descale=torch.ones(1)),
    "k_descale needs one row for all sequences": lambda: float8(k_descale=torch.ones(2, 2)),
    "v_descale needs shape [2, 2] or one element, got [3]": lambda: float8(v_descale=torch.ones(3)),
    "causal needs to be a bool": lambda: {"causal": ints([0, 1])},
    "window_size needs to be (left, right)": lambda: {"window_size": 4},
    "window_size needs to be (left, right), two integers": lambda: {"window_size": (None, None)},
    "softcap needs to be a number, got None": lambda: {"softcap": None},
    "k_descale needs to be a tensor, got float": lambda: float8(k_descale=0.5),
    "q needs 3 dimensions": lambda: {"q": torch.ones(1, 3, 4, 16)},
    "k needs 3 dimensions": lambda: pages() | {"block_table": None},
    "k needs 4 dimensions": lambda: {"block_table": ints([[0], [1]])},
    "out needs shape [3, 4, 16], got [3, 4, 8]": lambda: {"out": torch.zeros(3, 4, 8)},
    "needs cu_seqlens_k or seqused_k": lambda: {"cu_seqlens_k": None},
    "cu_seqlens_q needs to be an int32 or int64 tensor, got int": lambda: {"cu_seqlens_q": 2},
    "cu_seqlens_q needs shape [B + 1], got [0]": lambda: {"cu_seqlens_q": ints([])},
    "cu_seqlens_k needs shape [3], got [2]": lambda: {"cu_seqlens_k": ints([0, 8])},
    "seqused_k needs to be an int32 or int64 tensor, got torch.float32": lambda: {"seqused_k": torch.ones(2)},
    "block_table needs shape [2, max_pages]": lambda: pages([[0]]),
    # Values that the op would clamp.
    "cu_seqlens_q needs values of 0 or more that never decrease": lambda: {"cu_seqlens_q": ints([0, 3, 2])},
    "cu_seqlens_k needs values of 0 or more that never decrease": lambda: {"cu_seqlens_k": ints([-1, 3, 8])},
    "cu_seqlens_q needs values up to 3, got 4": lambda: {"cu_seqlens_q": ints([0, 1, 4])},
    "cu_seqlens_k needs values up to 8, got 9": lambda: {"cu_seqlens_k": ints([0, 3, 9])},
    "k has room for 0 to 5 keys of sequence 1, got 6 from seqused_k": lambda: {"seqused_k": ints([3, 6])},
    "k has room for 0 to 3 keys of sequence 0, got 4 from seqused_k": lambda: {"seqused_k": ints([4, 4])},
    "k has room for 0 to 3 keys of sequence 0, got -1 from seqused_k": lambda: {"seqused_k": ints([-1, 5])},
    "block_table has room for 0 to 8 keys of sequence 1, got 9 from seqused_k": lambda: pages(seqused_k=ints([3, 9])),
    "block_table has room for 0 to 4 keys of sequence 1, got 5 from cu_seqlens_k": lambda: pages([[0], [1]]),
    "block_table needs values from 0 to 2 where it is used, got 3": lambda: pages([[0, 0], [1, 3]]),
    # What attention looks at.
    "attention: alibi_slopes needs": lambda: {"alibi_slopes": torch.ones(3)},
    "attention: k_cache needs stride 1": lambda: {"k": torch.ones(8, 2, 32)[..., ::2]},
    "q requires grad": lambda: {"q": torch.ones(3, 4, 16, requires_grad=True)},
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_is_refused_before_anything_is_written(device, message):
    for changes in ({}, pages(), float8()):
        flash_attn_varlen_func(**good_call(**changes))
    call = good_call(**BAD_CALLS[message]())
    with pytest.raises(RuntimeError, match=re.escape(message)):
        flash_attn_varlen_func(**call)
    assert not call["out"].any()


def test_flash_attn_func_refuses_by_name_too():
    q = torch.ones(1, 2, 2, 8)
    with pytest.raises(RuntimeError, match="flash_attn_func: samebits does not serve qv"):
        flash_attn_func(q, q, q, qv=q)
    with pytest.raises(TypeError, match="unexpected keyword argument 'casual'"):
        flash_attn_func(q, q, q, casual=True)


def test_pages_that_a_call_does_not_use_may_be_anything(device):
    def call(left):
        """The second sequence's rows stand at keys 5 and 6, and the first has none."""
        changes = pages([[9, 9], [-1, 2]], seqused_k=ints([8, 7]), cu_seqlens_q=ints([1, 1, 3]), window_size=(left, 0))
        return flash_attn_varlen_func(**good_call(**changes))

    assert (call(1)[1:] == 1).all()
    with pytest.raises(RuntimeError, match="block_table needs values from 0 to 2 where it is used, got -1"):
        call(2)
