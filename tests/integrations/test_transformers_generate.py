"""A patched model's `generate` gives a prompt the text that it has alone, or refuses the call."""

import copy

import pytest
import torch
import transformers

from patched_models import PROMPT, inference, left_padded, model_on, patched_on  # noqa: F401
from samebits.integrations.transformers import patch
from support import assert_same_bits
from tiny_models import VOCAB, forced_model, random_ids, sentencepiece_tokenizer

PROMPTS = [[10, 11, 12, 13, 14, 15, 16, 17, 18], PROMPT, [9]]


def new_tokens(model, prompts, pad=0, seed=0, steps=6, **options):
    """Each row's new tokens, up to its end token."""
    torch.manual_seed(seed)
    batch, end = left_padded(prompts, pad), options.get("eos_token_id")
    ids = model.generate(**batch, **{"max_new_tokens": steps, "pad_token_id": pad} | options)
    rows = ids[:, batch["input_ids"].shape[1] :].tolist()
    return [row[: row.index(end) + 1] if end in row else row for row in rows]


def each_alone(model, prompts, **options):
    return [row for prompt in prompts for row in new_tokens(model, [prompt], **options)]


# Each is a function of the token that PROMPT would go on with. That token is also the padding, so that it matters.
SETTINGS = {
    "repetition_penalty": lambda _: {"repetition_penalty": 3.0},
    "no_repeat_ngram_size": lambda _: {"no_repeat_ngram_size": 1},
    "encoder_repetition_penalty": lambda _: {"encoder_repetition_penalty": 0.3},
    "encoder_no_repeat_ngram_size": lambda _: {"encoder_no_repeat_ngram_size": 1},
    "bad_words_ids": lambda first: {"bad_words_ids": [[first, *PROMPT, first]]},
    "min_length": lambda first: {"min_length": 7, "eos_token_id": first},
    "min_new_tokens": lambda first: {"min_new_tokens": 2, "eos_token_id": first},
    "forced tokens": lambda _: {"forced_bos_token_id": 3, "forced_eos_token_id": 4},
    "begin_suppress_tokens": lambda first: {"begin_suppress_tokens": [first]},
    "length penalty": lambda _: {"exponential_decay_length_penalty": (2, 3.0), "eos_token_id": 2},
    "guidance_scale": lambda _: {"guidance_scale": 3.0},
    "watermark": lambda _: {"watermarking_config": transformers.WatermarkingConfig(bias=10.0, context_width=2)},
    "beams": lambda _: {"num_beams": 4, "num_return_sequences": 2, "repetition_penalty": 3.0},
    "the caller's processor": lambda _: {"logits_processor": [transformers.RepetitionPenaltyLogitsProcessor(3.0)]},
}


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.slow
def test_padding_is_not_text(device, name):
    model = model_on(device)
    first = new_tokens(model, [PROMPT])[0][0]
    options = SETTINGS[name](first) | {"pad": first}
    stock = each_alone(model, PROMPTS, **options)
    patch(model)
    assert new_tokens(model, PROMPTS, **options) == each_alone(model, PROMPTS, **options) == stock


FILTERS = [
    {"top_k": 0},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
    {"min_p": 0.1, "repetition_penalty": 1.5},
    {"typical_p": 0.7, "epsilon_cutoff": 0.01, "eta_cutoff": 0.01, "renormalize_logits": True},
]


@pytest.mark.parametrize("filters", FILTERS, ids=" ".join)
def test_a_sample_follows_the_seed_and_its_prompt_alone(device, filters):
    model, options = patched_on(device), {"do_sample": True, **filters}
    alone = each_alone(model, PROMPTS, **options)
    assert new_tokens(model, PROMPTS, **options) == alone
    assert new_tokens(model, PROMPTS[::-1], **options) == alone[::-1]
    assert new_tokens(model, PROMPTS, seed=1, **options) != alone


@pytest.mark.parametrize("filters", FILTERS, ids=" ".join)
def test_sampling_reports_the_scores_of_transformers(device, filters):
    model, ids = model_on(device), torch.tensor([PROMPT])
    options = {"do_sample": True, "output_scores": True, "return_dict_in_generate": True, **filters}
    stock = copy.deepcopy(model)
    patch(model)
    result = model.generate(ids, max_new_tokens=3, **options)
    for step, scores in enumerate(result.scores):
        want = stock.generate(result.sequences[:, : 4 + step], max_new_tokens=1, **options).scores[0]
        torch.testing.assert_close(scores, want, atol=1e-3, rtol=0)
        assert scores[0, result.sequences[0, 4 + step]].isfinite()


@pytest.mark.slow
def test_a_pipeline_that_seeds_each_call_samples_alike_at_every_batch_size():
    model = patched_on("cpu", vocab_size=264)
    tokenizer = sentencepiece_tokenizer(pad_token="<unk>", padding_side="left")
    pipe = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")

    def sampled(batch_size):
        torch.manual_seed(0)
        return pipe(["a", "a b", "b b a"], batch_size=batch_size, do_sample=True, max_new_tokens=12)

    assert sampled(1) != sampled(3)
    generate = model.generate
    model.generate = lambda *args, **kwargs: (torch.manual_seed(0), generate(*args, **kwargs))[1]
    assert sampled(1) == sampled(2) == sampled(3)


def test_samples_have_the_models_distribution(device):
    model, count = patched_on(device), 2000
    tokens = new_tokens(model, [[5]], steps=1, do_sample=True, top_k=6, temperature=0.7, num_return_sequences=count)
    best, ids = model(torch.tensor([[5]])).logits[0, 0].double().topk(6)
    expected, seen = count * (best / 0.7).softmax(0), torch.tensor(tokens).flatten().bincount(minlength=VOCAB)[ids]
    assert seen.sum() == count
    assert ((seen - expected) ** 2 / expected).sum() < 35.9  # chi-squared with 5 degrees of freedom, at p = 1e-6


def test_prompts_steps_and_calls_draw_independently(device):
    model, prompts = patched_on(device), [[5, token] for token in range(48)]
    model.lm_head.weight.zero_()
    options = {"do_sample": True, "top_k": 0}
    assert len({row[0] for row in new_tokens(model, prompts, steps=1, **options)}) > 28
    assert len(set(new_tokens(model, [PROMPT], steps=24, **options)[0])) > 14
    once, again = (model.generate(torch.tensor([PROMPT]), max_new_tokens=4, **options).tolist() for _ in range(2))
    assert once != again


def test_equal_prompts_differ_by_their_count_alone(device):
    model = patched_on(device)
    samples = new_tokens(model, [PROMPT], do_sample=True, num_return_sequences=3)
    assert len({tuple(row) for row in samples}) == 3
    assert samples[:1] == new_tokens(model, [PROMPT], do_sample=True)
    assert new_tokens(model, [PROMPT, [1, 2], PROMPT, [3] * 7, PROMPT], do_sample=True)[::2] == samples
    assert new_tokens(model, PROMPTS, do_sample=True, num_return_sequences=3)[3:6] == samples


def test_embeddings_are_sampled_as_alone(device):
    model = patched_on(device)

    def sampled(prompts):
        ids, mask = left_padded(prompts).values()
        torch.manual_seed(0)
        embeddings = model.get_input_embeddings()(ids)
        return model.generate(inputs_embeds=embeddings, attention_mask=mask, max_new_tokens=5, do_sample=True)

    assert_same_bits(sampled(PROMPTS), torch.cat([sampled([prompt]) for prompt in PROMPTS]))


@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.parametrize("drafter", ["prompt lookup", "stock model", "patched model"])
def test_drafts_change_no_token(device, drafter, do_sample):
    model, prompts = model_on(device), [torch.randperm(VOCAB).tolist()]
    assistant = copy.deepcopy(model)
    patch(model)
    if drafter == "patched model":
        patch(assistant)
    drafts = {"prompt_lookup_num_tokens": 3} if drafter == "prompt lookup" else {"assistant_model": assistant}
    options = {"steps": 10, "do_sample": do_sample, "repetition_penalty": 1.2, "eos_token_id": VOCAB}
    assert new_tokens(model, prompts, **options, **drafts) == new_tokens(model, prompts, **options)


def test_the_callers_settings_are_not_changed():
    model, config = patched_on("cpu"), transformers.GenerationConfig(do_sample=True, max_new_tokens=2, top_p=0.9)
    model.generation_config.do_sample = True
    processors = transformers.LogitsProcessorList([transformers.MinPLogitsWarper(0.1)])
    before = config.to_dict(), model.generation_config.to_dict(), list(processors)
    model.generate(torch.tensor([PROMPT]), generation_config=config, logits_processor=processors)
    model.generate(torch.tensor([PROMPT]), max_new_tokens=2)
    assert (config.to_dict(), model.generation_config.to_dict(), processors) == before


def letters():
    return transformers.GPT2Tokenizer(vocab={letter: index for index, letter in enumerate("abcdef")}, merges=[])


def test_a_stop_string_neither_starts_in_the_padding_nor_waits_for_the_batch(device):
    a, b = 0, 1
    model = forced_model([b, b], vocab_size=6).to(device)
    patch(model)
    options = {"pad": a, "steps": 3, "stop_strings": ["abb"], "tokenizer": letters()}
    assert each_alone(model, [[b], [a, b]], **options) == [[b, b, b], [b]]
    assert new_tokens(model, [[b], [a, b]], **options) == [[b, b, b], [b, a, a]]


REFUSED = {
    "max_length, which counts padding; pass max_new_tokens": {"max_length": 12, "max_new_tokens": None},
    "num_beams and do_sample together": {"num_beams": 4, "do_sample": True},
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_would_follow_the_batch_is_refused(message):
    model = patched_on("cpu")
    assert new_tokens(model, [PROMPT], **REFUSED[message])
    with pytest.raises(ValueError, match=message):
        new_tokens(model, PROMPTS, **REFUSED[message])


def test_padding_on_the_right_is_refused():
    ids, mask = torch.tensor([PROMPT, random_ids(4)]), torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]])
    with pytest.raises(ValueError, match='padding_side to "left"'):
        patched_on("cpu").generate(ids, attention_mask=mask, max_new_tokens=1)


def test_drafts_with_stop_strings_are_refused():
    model = patched_on("cpu")
    with pytest.raises(ValueError, match="drafts and stop_strings"):
        new_tokens(model, [PROMPT], stop_strings="a", tokenizer=letters(), prompt_lookup_num_tokens=2)


def test_beams_whose_rows_would_shift_in_memory_are_refused(cuda):
    with pytest.raises(ValueError, match="num_beams=3 and this vocabulary size"):
        new_tokens(patched_on(cuda), PROMPTS, num_beams=3)
