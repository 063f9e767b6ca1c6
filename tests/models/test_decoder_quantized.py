"""A Decoder with quantised weights has the bits of one with their dequantised values."""

import copy
import gc
import pickle

import pytest
import torch
import transformers

from model_folders import save_byte_model
from samebits import CandidateHead, Decoder, QuantizedWeight, quantize
from samebits.cli import main
from support import assert_same_bits
from tiny_models import REAL_MODEL, factors_of, random_ids, tiny_model, trace

each_format = pytest.mark.parametrize("form", ["int4", "float8"])
# Its matrices end at the edges of tiles, so that they are joined, but inside blocks of scales.
JOINED = {"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 64, "intermediate_size": 192}


def dequantized(model, form, device, dtype=None):
    model = copy.deepcopy(model)
    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = quantize(module.weight, form).dequantize()
    return Decoder.from_transformers(model, device, dtype)


@each_format
@pytest.mark.parametrize(
    ("family", "sizes", "dtype"),
    [("llama3 tied", {}, torch.bfloat16), ("llama biases", JOINED, torch.float16), ("qwen3", JOINED, torch.bfloat16)],
    ids=["apart", "joined with biases", "joined"],
)
def test_the_bits_are_those_of_the_dequantised_model(device, form, family, sizes, dtype, tmp_path):
    model = tiny_model(family, **sizes).to(dtype)
    model.save_pretrained(tmp_path)
    decoder, ids = Decoder.from_pretrained(tmp_path, device, quantize=form), random_ids(40)
    layer = decoder._model.layers[0]
    assert [part.weight.format for part in (*layer.attention.qkv, *layer.mlp.gate_up)] == [form] * (2 if sizes else 5)
    assert isinstance(layer.mlp.down.weight, QuantizedWeight)
    want = dequantized(model, form, device).logits(ids)
    for rows in (1, 7, None):
        assert_same_bits(decoder.logits(ids, rows), want)
    assert_same_bits(pickle.loads(pickle.dumps(decoder)).logits(ids), want)


@each_format
def test_batches_and_drafts_change_no_bit(device, form, tmp_path):
    model = tiny_model(**JOINED).bfloat16()
    model.save_pretrained(tmp_path)
    decoder, plain = Decoder.from_pretrained(tmp_path, device, quantize=form), dequantized(model, form, device)
    prompts, options = [random_ids(count) * 2 for count in (1, 6, 19)], {"temperature": 0.7, "seed": 3}
    alone = [trace(plain, [prompt], 12, **options)[0] for prompt in prompts]
    head = CandidateHead(factors_of(decoder.lm_head), decoder.lm_head, 16)
    for drafting in ({}, {"draft": "ngram"}, {"draft": decoder}, {"draft": decoder, "draft_head": head}):
        for (got, logits), (want, wanted) in zip(
            trace(decoder, prompts, 12, **options, **drafting), alone, strict=True
        ):
            assert got.tokens == want.tokens
            assert_same_bits(logits, wanted)


def test_a_float32_checkpoint_becomes_bfloat16_unless_told_otherwise(device, tmp_path):
    model = tiny_model()
    model.save_pretrained(tmp_path)
    for asked, dtype in ((None, torch.bfloat16), ("float16", torch.float16)):
        decoder = Decoder.from_pretrained(tmp_path, device, asked, quantize="int4")
        want = dequantized(copy.deepcopy(model).to(dtype), "int4", device)
        assert_same_bits(decoder.logits([1, 2, 3]), want.logits([1, 2, 3]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int8"}, "quantize needs to be None, 'int4' or 'float8', got 'int8'"),
        ({"quantize": "int4", "dtype": "float32"}, "quantize needs dtype float16 or bfloat16, got float32"),
        ({"quantize": "int4", "linear_mode": "gemm"}, "quantize needs linear_mode='fixed', got 'gemm'"),
    ],
)
def test_bad_options_are_refused_before_anything_is_loaded(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        Decoder.from_pretrained(tmp_path, "cpu", **options)


def test_a_matrix_that_is_not_finite_is_named(device, tmp_path):
    model = tiny_model().half()
    model.model.layers[1].mlp.up_proj.weight.data[3, 4] = torch.inf
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj\.weight cannot be quantised .*needs to be finite"):
        Decoder.from_pretrained(tmp_path, device, quantize="float8")


@pytest.mark.slow
@pytest.mark.parametrize(("form", "share"), [("int4", 4.5 / 16), ("float8", 0.5)])
def test_the_gpu_never_holds_the_16_bit_model(cuda, form, share, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8, "num_hidden_layers": 16}
    model = tiny_model(**sizes).bfloat16()
    model.save_pretrained(tmp_path)
    whole = sum(weight.nbytes for weight in model.parameters())  # 286 MB

    def requested(kind):  # without what the allocator adds in rounding up
        return torch.cuda.memory_stats().get(f"requested_bytes.all.{kind}", 0)

    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = requested("current")
    decoder = Decoder.from_pretrained(tmp_path, cuda, quantize=form)
    assert decoder.device.type == "cuda"
    assert requested("current") - before < (share + 0.01) * whole
    assert share * whole / 2 < requested("peak") - before < share * whole + 40e6


@each_format
def test_the_command(device, form, tmp_path, capsys):
    save_byte_model(tmp_path)
    words = ["generate", str(tmp_path), "abab", "--max-new-tokens", "9", "--device", device.type]
    assert main([*words, "--quantize", form, "--draft", str(tmp_path), "--no-adapt", "--check"]) == 0
    *_, check, figures = capsys.readouterr().out.splitlines()
    assert check.startswith("check passed")
    assert figures.endswith(f"bfloat16, {form} weights)")
    assert "4.50 tokens per pass" in figures  # the draft model is quantised alike, so every guess is right
    assert main([*words, "--quantize", form, "--dtype", "float32"]) == 2
    assert "quantize needs dtype float16 or bfloat16" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.real_model
@pytest.mark.parametrize(("form", "most"), [("int4", 0.4), ("float8", 0.03)])
def test_the_real_model_keeps_its_distributions(device, form, most):
    text = "The tide rises twice a day, because the Moon pulls on the oceans, and the Earth turns beneath the Moon."
    model = transformers.AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.bfloat16)
    decoder = Decoder.from_pretrained(REAL_MODEL, device, quantize=form)
    ids = decoder.tokenizer.encode(text)
    assert_same_bits(decoder.logits(ids), dequantized(model, form, device).logits(ids))
    # In float32, so that the figure is the weights' alone: the rounding of 16-bit activations moves it by about 0.015.
    exact, rounded = (
        each.logits(ids).double().log_softmax(-1)
        for each in (Decoder.from_transformers(model, device, "float32"), dequantized(model, form, device, "float32"))
    )
    assert 0 < (exact.exp() * (exact - rounded)).sum(-1).mean() < most  # the KL divergence
