"""The decoder on small random models."""

import numpy
import pytest
import torch
import transformers

from samebits import Decoder
from support import NAN, assert_same_bits
from tiny_models import CONTEXT, FAMILIES, VOCAB, forced_model, random_ids, sentencepiece_tokenizer, tiny_model, trace


@pytest.mark.parametrize("family", FAMILIES)
def test_float32_logits_agree_with_transformers(device, family):
    model, ids = tiny_model(family).to(device), random_ids(300)
    with torch.no_grad():
        want = model(torch.tensor([ids])).logits[0]
    torch.testing.assert_close(Decoder.from_transformers(model).logits(ids), want, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["llama", "qwen3", "mistral window"])
@pytest.mark.slow
def test_every_pass_size_has_the_bits_of_single_steps(device, dtype, family):
    decoder, ids = Decoder.from_transformers(tiny_model(family), device, dtype), random_ids(140)
    steps = decoder.logits(ids, 1)
    for rows in (*range(2, 17), 100, None):
        assert_same_bits(decoder.logits(ids, rows), steps, f"with {rows} rows a pass")
    assert_same_bits(decoder.logits(ids + random_ids(4))[:140], steps, "with drafts appended")


@pytest.mark.parametrize("family", ["llama3 tied", "qwen2 window"])
def test_batches_and_drafts_change_no_bit(device, dtype, family):
    decoder = Decoder.from_transformers(tiny_model(family), device, dtype)
    prompts = [random_ids(count) for count in (1, 700, 5, 256, 63)] + [[3, 4, 5] * 9]
    alone = [trace(decoder, [prompt], 30)[0] for prompt in prompts]
    for prompt, (result, logits) in zip(prompts, alone, strict=True):
        assert (result.passes, result.text, result.stop_reason) == (30, None, "length")
        assert result.tokens == logits.argmax(-1).tolist()
        assert_same_bits(decoder.logits(prompt + result.tokens[:-1])[-30:], logits)
    for draft, draft_tokens in ((None, 4), ("ngram", 1), ("ngram", 4), ("ngram", 15)):
        for (result, logits), (want, want_logits) in zip(
            trace(decoder, prompts, 30, draft, draft_tokens), alone, strict=True
        ):
            assert result.tokens == want.tokens
            assert_same_bits(logits, want_logits)


def test_more_prompts_than_one_batch_holds(device):
    decoder, prompts = Decoder.from_transformers(tiny_model(), device), [random_ids(3) for _ in range(70)]
    assert decoder.generate(prompts, 3)[60:] == decoder.generate(prompts[60:], 3)


@pytest.fixture
def cycling(device):
    """A model whose next token is always (token + 1) % 10, so that every draft from a cycle is accepted."""
    model = tiny_model()
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
        model.model.norm.weight.fill_(1)
        model.model.embed_tokens.weight.copy_(torch.eye(VOCAB, 96))
        model.lm_head.weight.zero_()[:10, :10] = torch.eye(10).roll(1, 0)
    return Decoder.from_transformers(model, device)


def test_accepted_drafts_save_passes(cycling):
    [result] = cycling.generate([[*range(10), 0]], 20, "ngram", 4, adapt=False)
    assert (result.tokens, result.passes) == ([*range(1, 10), *range(10), 0], 4)


def test_an_end_token_or_the_budget_stops_inside_a_draft(cycling):
    prompt = [*range(10), 0]
    [ended] = cycling.generate([prompt], 20, "ngram", 8, eos_token_ids=[3, 5], adapt=False)
    assert (ended.tokens, ended.passes, ended.stop_reason) == ([1, 2, 3], 1, "end")
    assert [result.tokens for result in cycling.generate([prompt, [7]], 2, "ngram", 8, adapt=False)] == [[1, 2], [8, 9]]
    assert cycling.generate([prompt], 0)[0].tokens == []
    assert cycling.generate([]) == []


@pytest.mark.parametrize("kind", [int, numpy.int64, torch.tensor, lambda end: numpy.array([end]), lambda end: {end}])
@pytest.mark.parametrize("end", [0, 2])
def test_end_tokens_of_any_integer_type(kind, end):
    model = forced_model([5, 6, end, 7])
    assert Decoder.from_transformers(model).generate([[5]], 3, eos_token_ids=kind(end))[0].tokens == [6, end]
    model.generation_config.eos_token_id = kind(end)
    assert Decoder.from_transformers(model).generate([[5]], 3)[0].tokens == [6, end]


@pytest.mark.parametrize("end", [2, 9])
def test_the_models_and_the_tokenizers_end_tokens_both_stop(end):
    model = forced_model([5, end, 263, 263], eos_token_id=9)
    [result] = Decoder.from_transformers(model, tokenizer=sentencepiece_tokenizer()).generate([[5]], 4)
    assert (result.tokens, result.stop_reason) == ([end], "end")


@pytest.mark.parametrize(
    "setting",
    [
        {"encoder_repetition_penalty": 3.0},
        {"guidance_scale": 3.0},
        {"watermarking_config": {"bias": 10.0}},
        {"exponential_decay_length_penalty": [2, 3.0]},
        {"forced_bos_token_id": 0},
        {"no_repeat_ngram_size": 1},
        {"max_new_tokens": 7},
        {"do_sample": True, "temperature": 0.6, "top_p": 0.9},
        {"not_yet_invented": 2},
    ],
    ids=str,
)
def test_generation_settings_that_are_not_applied_are_named(setting):
    model = tiny_model()
    model.generation_config = transformers.GenerationConfig(**setting)
    with pytest.warns(UserWarning, match="will not be applied") as caught:
        Decoder.from_transformers(model)
    assert [(all(f"{name}=" in str(one.message) for name in setting), one.filename) for one in caught] == [
        (True, __file__)
    ]


@pytest.mark.filterwarnings("error")
def test_generation_settings_that_change_nothing_are_not_named():
    model = tiny_model()
    neutral = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "suppress_tokens": [], "use_cache": False}
    model.generation_config = transformers.GenerationConfig(bos_token_id=1, eos_token_id=2, pad_token_id=0, **neutral)
    assert Decoder.from_transformers(model).eos_token_ids == (2,)


@pytest.mark.parametrize(
    "rope", [{"rope_type": "linear"}, {"rope_type": "yarn", "original_max_position_embeddings": 16}]
)
def test_scaled_rotation_lengthens_the_context(rope):
    model = tiny_model(max_position_embeddings=16, rope_parameters={"rope_theta": 1e4, "factor": 4.0, **rope})
    decoder, ids = Decoder.from_transformers(model), random_ids(64)
    with torch.no_grad():
        torch.testing.assert_close(decoder.logits(ids), model(torch.tensor([ids])).logits[0], atol=1e-3, rtol=0)
    with pytest.raises(ValueError, match="past the model's context of 64"):
        decoder.logits([*ids, 1])


def test_generation_stops_at_the_end_of_the_context(cycling):
    [result] = cycling.generate([[i % 10 for i in range(CONTEXT - 2)]], 50, "ngram", adapt=False)
    assert (result.tokens, result.stop_reason) == ([2, 3, 4], "context")


@pytest.mark.parametrize("mode", ["rows", "gemm", "batched_gemv"])
def test_linear_modes(device, mode):
    model, ids = tiny_model("llama biases"), random_ids(12)
    decoder = Decoder.from_transformers(model, device, linear_mode=mode)
    torch.testing.assert_close(
        decoder.logits(ids), Decoder.from_transformers(model, device).logits(ids), atol=1e-4, rtol=0
    )
    if mode == "rows":
        assert_same_bits(decoder.logits(ids, 1), decoder.logits(ids, 5))


def test_frequencies_stay_float32_in_a_16_bit_model():
    model, ids = tiny_model(), random_ids(500)
    want = Decoder.from_transformers(model, dtype=torch.bfloat16).logits(ids)
    assert_same_bits(Decoder.from_transformers(model.bfloat16()).logits(ids), want)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"prompts": [[1], []]}, ValueError, "prompt 1 is empty"),
        ({"prompts": [[1, VOCAB]]}, ValueError, "prompt 0 holds the id 97, outside the vocabulary of 97"),
        ({"prompts": [[-1]]}, ValueError, "the id -1"),
        ({"prompts": [[1] * (CONTEXT + 1)]}, ValueError, "1025 tokens, past the model's context of 1024"),
        ({"prompts": ["hello"]}, ValueError, "no tokenizer"),
        ({"prompts": "hello"}, TypeError, "a list of prompts"),
        ({"prompts": [1, 2]}, TypeError, "prompt 0 needs to be a string or a flat list"),
        (
            {"prompts": {"prompt": "a b"}},
            TypeError,
            "a list of prompts, each a string or a list of token ids, got dict",
        ),
        ({"prompts": sentencepiece_tokenizer()(["a b"])}, TypeError, 'got BatchEncoding.*pass its "input_ids"'),
        ({"prompts": {(1,), (2,)}}, TypeError, "a list of prompts.*got set"),
        ({"prompts": [[1], b"\x01\x02"]}, TypeError, "prompt 1 needs to be a string or a flat list.*bytes"),
        ({"prompts": [{5: 0, 6: 0}]}, TypeError, "prompt 0 needs.*dict"),
        ({"prompts": [{5, 6}]}, TypeError, "prompt 0 needs.*set"),
        ({"prompts": [torch.tensor([True, False])]}, TypeError, "prompt 0 needs"),
        ({"seed": {1}}, TypeError, "seed needs to be an integer"),
        ({"eos_token_ids": "</s>"}, TypeError, "eos_token_ids needs to be an integer or a list of them, got '</s>'"),
        ({"eos_token_ids": b"a"}, TypeError, "eos_token_ids needs"),
        ({"max_new_tokens": -1}, ValueError, "max_new_tokens needs"),
        ({"draft": "eagle"}, ValueError, "draft needs"),
        ({"draft": object()}, ValueError, "draft needs .* got object$"),
        ({"draft": "self", "draft_tree": None}, TypeError, "draft_tree needs to be True or False, got None"),
        ({"adapt": "no"}, TypeError, "adapt needs to be True or False"),
        ({"draft": "ngram", "draft_head": object()}, ValueError, "draft_head needs draft to be a Decoder"),
        ({"temperature": -1}, ValueError, "temperature needs to be finite and not negative, got -1"),
        ({"temperature": NAN}, ValueError, "temperature needs"),
        ({"temperature": "hot"}, ValueError, "temperature needs"),
        ({"top_k": -1}, ValueError, "top_k needs"),
        ({"top_p": 0}, ValueError, "top_p needs to be above 0 and at most 1, got 0"),
        ({"seed": [1, 2]}, ValueError, "seed needs one integer for each of the 1 prompts, got 2"),
        ({"seed": 2**64}, ValueError, "seed needs to fit 64 bits"),
        ({"seed": 0.5}, TypeError, "seed needs to be an integer"),
        ({"draft_tokens": 1.5}, ValueError, "draft_tokens needs"),
    ],
)
def test_bad_requests(arguments, error, message):
    with pytest.raises(error, match=message):
        Decoder.from_transformers(tiny_model()).generate(**{"prompts": [[1]], **arguments})


def test_nan_logits_are_an_error(device):
    model = tiny_model()
    model.lm_head.weight.data[5, 0] = NAN
    with pytest.raises(RuntimeError, match="prompt 0 gave NaN logits"):
        Decoder.from_transformers(model, device).generate([[1]])
