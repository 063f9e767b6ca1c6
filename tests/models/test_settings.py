"""What each setting of `generate` does to a text."""

import random
from collections import Counter
from types import SimpleNamespace

import numpy
import pytest
import torch
import transformers

import samebits
from model_folders import put_in_hub_cache, save_byte_model
from samebits import Decoder
from samebits.cli.streaming import TextStream
from samebits.decoder.stops import Pieces, StopFinder, before_stop
from samebits.decoder.text import continuation
from samebits.models.checkpoint import load_tokenizer
from samebits.models.seeds import sampling_key
from support import NAN, assert_same_bits, ints
from tiny_models import forced_model, random_ids, sentencepiece_tokenizer, tiny_model, trace


def penalized(logits, prompt, new, repetition, presence, frequency):
    logits, seen = logits.float().clone(), sorted({*prompt, *new})
    repetition, presence, frequency = torch.tensor([repetition, presence, frequency])
    logits[seen] = torch.where(logits[seen] > 0, logits[seen] / repetition, logits[seen] * repetition)
    for token, count in Counter(new).items():
        logits[token] -= frequency * count + presence
    return logits


@pytest.mark.parametrize("penalties", [(1.7, 0, 0), (1, 0.9, 0), (1, 0, 0.4), (0.6, -1.0, 0.3)], ids=str)
@pytest.mark.parametrize("temperature", [0, 0.5])
def test_penalties_follow_their_formula_and_count_drafts(engine_device, dtype, penalties, temperature):
    decoder, prompt = Decoder.from_transformers(tiny_model(), engine_device, dtype), random_ids(30)
    names = ("repetition_penalty", "presence_penalty", "frequency_penalty")
    options = {"temperature": temperature, "min_p": 0.05}
    [(result, logits)] = trace(decoder, [prompt], 60, **dict(zip(names, penalties, strict=True)), **options)
    rows = torch.stack([penalized(row, prompt, result.tokens[:i], *penalties) for i, row in enumerate(logits)])
    seeds = ints(sampling_key(0, prompt), torch.int64).expand(60)
    assert result.tokens == samebits.sample(rows, seeds, torch.arange(30, 90), **options).tolist()
    assert result.tokens != decoder.generate([prompt], 60, **options)[0].tokens
    assert_same_bits(torch.tensor(result.logprobs), samebits.log_probs(logits, ints(result.tokens)))

    oracle = SimpleNamespace(propose=lambda _, tokens, count: result.tokens[len(tokens) - 30 :])
    for draft in (oracle, decoder):
        [drafted] = decoder.generate(
            [prompt], 60, draft, 9, adapt=False, **dict(zip(names, penalties, strict=True)), **options
        )
        assert (drafted.tokens, drafted.logprobs, drafted.passes) == (result.tokens, result.logprobs, 6)


def test_the_repetition_penalty_is_transformers():
    model, prompt = tiny_model(), random_ids(9)
    want = model.generate(torch.tensor([prompt]), max_new_tokens=30, repetition_penalty=1.3)[0, 9:].tolist()
    assert Decoder.from_transformers(model).generate([prompt], 30, repetition_penalty=1.3)[0].tokens == want


def test_top_logprobs_are_the_likeliest_tokens(engine_device, dtype):
    decoder, counts = Decoder.from_transformers(tiny_model(), engine_device, dtype), [0, 1, 5, 200]
    options = {"temperature": 0.6, "logprobs_at_temperature": [False, False, True, True], "top_logprobs": counts}
    traced = trace(decoder, [[3, 4] * 5] * 4, 7, "ngram", **options)
    assert traced[0][0].top_logprobs == []
    for (result, logits), count, heat in zip(traced[1:], counts[1:], (1, 0.6, 0.6), strict=True):
        ids = logits.argsort(descending=True, stable=True)[:, :count]
        assert [list(top) for top in result.top_logprobs] == ids.tolist()
        values = torch.tensor([list(top.values()) for top in result.top_logprobs])
        assert_same_bits(values, samebits.log_probs(logits, ids, temperature=heat))


def test_settings_for_each_prompt_in_any_kind_of_list():
    decoder, prompts = Decoder.from_transformers(tiny_model()), [[1], [2]]
    want = [*decoder.generate(prompts[:1], 3, temperature=2.0), *decoder.generate(prompts[1:], 5, top_k=4)]
    for budgets in ([3, 5], (3, 5), range(3, 6, 2), numpy.array([3, 5]), torch.tensor([3, 5])):
        assert decoder.generate(prompts, budgets, temperature=[numpy.float32(2), None], top_k=[None, 4]) == want


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"temperature": [1, -1]}, "prompt 1: temperature needs to be finite and not negative, got -1"),
        ({"max_new_tokens": [1]}, "max_new_tokens needs one value for each of the 2 prompts, got 1"),
        ({"stop": [["a"]]}, "stop needs one list for each of the 2 prompts, got 1"),
        ({"stop": [""]}, "stop needs to be a list of strings that are not empty"),
        ({"stop": [5]}, "stop needs to be a list of strings"),
        ({"stop": "a"}, "prompt 0 has stop strings, but this model has no tokenizer"),
        ({"min_p": 1.5}, "min_p needs to be from 0 to 1"),
        ({"repetition_penalty": 0}, "repetition_penalty needs to be finite and above 0"),
        ({"presence_penalty": NAN}, "presence_penalty needs to be finite"),
        ({"frequency_penalty": 1e39}, "frequency_penalty needs to be finite"),
        ({"n": 0}, "n needs to be an integer of 1 or more"),
        ({"n": 10**12}, "n needs to be at most 65536"),
        ({"top_logprobs": 257}, "top_logprobs needs to be at most 256"),
        ({"top_logprobs": True}, "top_logprobs needs to be an integer"),
        ({"logprobs_at_temperature": 1}, "needs to be true or false"),
        ({"temprature": 1}, "there is no setting 'temprature'; these are: max_new_tokens, temperature"),
    ],
    ids=str,
)
def test_bad_settings(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Decoder.from_transformers(tiny_model()).stream([[1], [2]], **settings)


def test_greedy_samples_get_a_warning():
    with pytest.warns(UserWarning, match="all n samples of a prompt are equal"):
        first, second = Decoder.from_transformers(tiny_model()).generate([[1]], 3, top_p=0.9, n=2)
    assert first.tokens == second.tokens


def byte_ids(text):
    return [3 + byte for byte in text.encode()]


@pytest.mark.parametrize(
    ("stop", "text", "tokens"),
    [
        (["z"], "x by", 4), (["y"], "x b", 3), ("by", "x ", 3), ([" "], "x", 2), (["b", " b"], "x", 2),
        (["é"], "x byz", 6), (["zé日"], "x by", 9), (["a"], None, 10), (["ax"], None, 10), (["w"], "x byzé日", 10),
    ],
    ids=str,
)  # fmt: skip
def test_a_text_ends_before_its_stop_string(engine_device, stop, text, tokens):
    chain = [262, *byte_ids("x"), 263, *byte_ids("yzé日w")]  # the prompt is "a"
    decoder = Decoder.from_transformers(forced_model(chain), engine_device, tokenizer=sentencepiece_tokenizer())
    for draft in (None, decoder, "self"):
        [result] = decoder.generate([chain[:1]], 10, draft, stop=stop, adapt=False)
        assert (result.tokens, len(result.logprobs)) == (chain[1 : 1 + tokens], tokens)
        assert (result.text, result.stop_reason) == (("x byzé日w", "length") if text is None else (text, "stop"))


@pytest.mark.parametrize("kind", ["sentencepiece", "bytes"])
def test_the_watch_stops_where_reading_the_whole_text_would(kind, tmp_path, capsys):
    if kind == "bytes":
        save_byte_model(tmp_path)
    tokenizer, rng = load_tokenizer(tmp_path) if kind == "bytes" else sentencepiece_tokenizer(), random.Random(0)
    pieces, letters, stops = Pieces(tokenizer), "ab é日\n", 0
    alphabet = [tokenizer.encode(letter, add_special_tokens=False) for letter in letters] + [
        [1],
        [200],
        [263 % len(tokenizer)],
    ]
    for _ in range(300):
        prompt, new = ([token for _ in range(count) for token in rng.choice(alphabet)] for count in (2, 25))
        strings = ["".join(rng.choices(letters, k=rng.randint(1, 3))) for _ in range(2)]
        texts = [continuation(tokenizer, prompt, new[: i + 1]) for i in range(len(new))]
        want = next((i for i, text in enumerate(texts) if any(string in text for string in strings)), None)
        watch, printer = StopFinder(pieces, strings, len(prompt)), TextStream(tokenizer, prompt, strings)
        assert next((i for i in range(len(new)) if watch.is_complete(prompt + new[: i + 1])), None) == want
        stops += want is not None
        for token in new[: None if want is None else want + 1]:
            printer.add(token)
        printer.finish()
        if (text := before_stop(texts[-1 if want is None else want], strings)).replace("\n", "").isprintable():
            assert capsys.readouterr().out == text + "\n"
        capsys.readouterr()
    assert 100 < stops < 290


def test_chat_messages_go_through_the_template():
    tokenizer = sentencepiece_tokenizer()
    tokenizer.chat_template = "{{ bos_token }}{% for m in messages %}{{ m.role }}:{{ m.content }} {% endfor %}b"
    decoder = Decoder.from_transformers(tiny_model(vocab_size=264), tokenizer=tokenizer)
    chat = [{"role": "system", "content": "a"}, {"role": "user", "content": "é"}]
    [result] = decoder.generate([chat], 4)
    assert result.prompt_tokens == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert decoder.generate([result.prompt_tokens], 4) == [result]
    for prompts, message in (
        (chat, "prompt 0 needs.*Put each chat in a list of its own"),
        ([[{"role": "user", "text": "a"}]], 'prompt 0 needs messages that each have a "role" and a "content"'),
        ([[chat[0], 5]], "message 1 is 5"),
    ):
        with pytest.raises(TypeError, match=message):
            decoder.generate(prompts)
    tokenizer.chat_template = None
    with pytest.raises(ValueError, match="prompt 0 is a chat, but this model has no chat template"):
        decoder.generate([chat])


@pytest.mark.filterwarnings("error")
def test_one_switch_takes_the_models_generation_settings():
    model, tokenizer = tiny_model(vocab_size=264), sentencepiece_tokenizer()
    plain = Decoder.from_transformers(model, tokenizer=tokenizer)
    settings = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.2}
    model.generation_config = transformers.GenerationConfig(
        do_sample=True, max_new_tokens=9, stop_strings="ab", **settings
    )
    decoder = Decoder.from_transformers(model, tokenizer=tokenizer, use_generation_config=True)
    assert decoder.defaults == plain.defaults.changed({"max_new_tokens": 9, "stop": ["ab"], **settings})
    assert decoder.generate([[1]]) == plain.generate([[1]], 9, **settings) != plain.generate([[1]], 9)
    assert decoder.generate([[1]], 5, temperature=0) == plain.generate([[1]], 5, repetition_penalty=1.2)

    model.generation_config = transformers.GenerationConfig(do_sample=True, no_repeat_ngram_size=2)
    with pytest.warns(UserWarning, match="the model's no_repeat_ngram_size=2 will not be applied"):
        assert Decoder.from_transformers(model, use_generation_config=True).defaults.temperature == 1
    model.generation_config = transformers.GenerationConfig(do_sample=True, top_p=7.0)
    with pytest.raises(ValueError, match="the model's generation config: top_p needs"):
        Decoder.from_transformers(model, use_generation_config=True)


def test_a_revision_chooses_the_weights(tmp_path, monkeypatch):
    save_byte_model(tmp_path / "main")
    name, snapshot = put_in_hub_cache(tmp_path / "main", tmp_path / "cache", monkeypatch)
    older, commit = snapshot.with_name("1" * 40), "1" * 40
    save_byte_model(older)
    tiny_model(vocab_size=256).save_pretrained(older)
    (snapshot.parents[1] / "refs" / "v1").write_text(commit)
    want = Decoder.from_pretrained(older, "cpu").generate(["a"], 4)
    assert Decoder.from_pretrained(name, "cpu").generate(["a"], 4) != want
    for revision in ("v1", commit):
        assert Decoder.from_pretrained(name, "cpu", revision=revision).generate(["a"], 4) == want
    with pytest.raises(OSError, match="at the revision v2"):
        Decoder.from_pretrained(name, "cpu", revision="v2")
    with pytest.raises(ValueError, match="revision needs a model on the hub"):
        Decoder.from_pretrained(older, "cpu", revision="v1")
