"""Many prompts at once: pages, eviction, streams, failures and scores, on small random models."""

import gc
import pickle
import random
import sys
import tracemalloc
import weakref

import pytest
import torch

import samebits
from samebits import Decoder, GenerationError
from samebits.decoder import rounds, workspaces
from samebits.decoder.balance import even_schedule
from samebits.decoder.rounds import Rounds
from support import NAN, assert_same_bits, ints
from tiny_models import CONTEXT, VOCAB, random_ids, sentencepiece_tokenizer, tiny_model


@pytest.fixture
def device(engine_device):
    return engine_device


@pytest.fixture
def plans(monkeypatch):
    """Every round's plan."""
    seen, start = [], Rounds.start
    monkeypatch.setattr(Rounds, "start", lambda self, plan, *more: seen.append(plan) or start(self, plan, *more))
    return seen


def test_many_even_texts_are_sorted_and_keep_their_bits(device, monkeypatch, plans):
    monkeypatch.setattr(rounds, "even_schedule", lambda plan, kv_heads, _: even_schedule(plan, kv_heads, sm_count=2))
    decoder, prompts = Decoder.from_transformers(tiny_model(), device), [random_ids(n) for n in (30, 3, 17, 9, 22)]
    options = {"temperature": 1.0, "eos_token_ids": []}
    together = decoder.generate(prompts, 6, **options)
    assert [job.index for job in plans[1].jobs] == [1, 3, 2, 4, 0]
    for prompt, got in zip(prompts, together, strict=True):
        [want] = decoder.generate([prompt], 6, **options)
        assert (got.tokens, got.logprobs) == (want.tokens, want.logprobs)


def drawn_settings(rng):
    choices = {
        "max_new_tokens": [1, 2, 3, 5], "temperature": [0, 0.7, 1.5], "top_k": [0, 0, 9], "top_p": [1, 1, 0.8],
        "min_p": [0, 0, 0.1], "repetition_penalty": [1, 1, 1.4], "presence_penalty": [0, 0, -2.0],
        "frequency_penalty": [0, 0, 0.3], "seed": range(99), "stop": [[], ["a"], ["b", "0"]],
        "eos_token_ids": [[], [7, 30, 200]], "top_logprobs": [0, 0, 3], "logprobs_at_temperature": [False, True],
    }  # fmt: skip
    return {name: rng.choice(values) for name, values in choices.items()}


def columns(settings):
    return {name: [each[name] for each in settings] for name in settings[0]}


@pytest.mark.slow
@pytest.mark.parametrize("shared", [False, True], ids=["own prefixes", "shared prefixes"])
def test_two_thousand_prompts_have_the_bits_that_each_has_alone(device, shared, plans):
    rng, tokenizer = random.Random(shared), sentencepiece_tokenizer()
    model = tiny_model("qwen2 window", vocab_size=264)
    first_layer = tiny_model("qwen2", vocab_size=264, num_hidden_layers=1)
    first_layer.load_state_dict(model.state_dict(), strict=False)

    def decoder(model, **options):
        return Decoder.from_transformers(model, device, torch.bfloat16, tokenizer=tokenizer, copy=True, **options)

    def ids(count):
        return [rng.randrange(264) for _ in range(count)]

    starts = [ids(count) if shared else [] for count in (0, 16, 33, 70)]
    prompts = [rng.choice(starts) + ids(rng.choice([1, 3, 15, 16, 17, 40])) for _ in range(2000)]
    settings, roomy, small = [drawn_settings(rng) for _ in prompts], decoder(model), decoder(model, cache_tokens=640)
    for long in settings[::33]:  # together they outgrow the small cache
        long.update(max_new_tokens=rng.randint(50, 90), stop=[], eos_token_ids=[])
    alone = [roomy.generate([prompt], **own)[0] for prompt, own in zip(prompts, settings, strict=True)]
    assert {result.stop_reason for result in alone} == {"length", "end", "stop"}

    for draft in (None, "ngram", decoder(first_layer), "self"):
        plans.clear()
        results = small.generate(prompts, draft=draft, draft_tokens=3, adapt=False, **columns(settings))
        assert results == alone
        assert (draft is None) == (sum(r.passes for r in results) == sum(r.passes for r in alone))
        assert sum(len(plan.admitted) for plan in plans) > len(prompts) + 10  # so that many were evicted
        starts_late = [
            job
            for plan in plans
            for job, first in zip(plan.jobs, plan.entries[1::4], strict=True)
            if first > 0 and any(job is new for _, new in plan.admitted)
        ]
        assert (len(starts_late) > 1000) == shared
    assert roomy.generate(prompts, **columns(settings)) == alone


def test_samples_are_adjacent_and_share_their_prompt(device, plans):
    decoder, prompts = Decoder.from_transformers(tiny_model(), device), [random_ids(65), random_ids(3)]
    results = decoder.generate(prompts, 6, temperature=1.0, seed=[2**64 - 2, 5], n=[8, 2])
    assert sum(plan.rows for plan in plans) == 64 + 2 * 2 + 10 * 6
    assert [result.seed for result in results] == [2**64 - 2, 2**64 - 1, *range(6), 5, 6]
    for result, prompt in zip(results, [prompts[0]] * 8 + [prompts[1]] * 2, strict=True):
        assert result.prompt_tokens == prompt
        assert decoder.generate([prompt], 6, temperature=1.0, seed=result.seed) == [result]


def test_shared_pages_do_not_outlive_a_call(device):
    model, prompt = tiny_model().to(device), random_ids(40)
    decoder = Decoder.from_transformers(model)
    decoder.generate([prompt] * 2, 4)
    model.model.embed_tokens.weight.data.neg_()
    assert decoder.generate([prompt] * 2, 4) == Decoder.from_transformers(model).generate([prompt] * 2, 4)


def test_results_come_as_they_finish(device):
    decoder, prompts = Decoder.from_transformers(tiny_model(), device), [[1], [2], [3], [4]]
    stream = decoder.stream(prompts, [9, 0, 30, 3])
    got = [(index, result, torch.is_inference_mode_enabled()) for index, result in stream]
    want = decoder.generate(prompts, [9, 0, 30, 3])
    assert (got, stream.total) == ([(index, want[index], False) for index in (1, 3, 0, 2)], 4)


def test_cancelling_costs_the_others_nothing(device):
    decoder = Decoder.from_transformers(tiny_model(), device, max_sequences=2)
    prompts, texts = [[1], [2], [3], [4], [5]], decoder.generate([[1], [4]], 99)
    ends = [texts[0].tokens[2], [], [], texts[1].tokens[5], []]
    want, stream = (call(prompts, 99, eos_token_ids=ends) for call in (decoder.generate, decoder.stream))
    got = dict([next(stream)])
    for index in (0, 1, 1, 2):  # one that has come, one that runs, and one that has hardly begun
        stream.cancel(index)
    got |= dict([next(stream), next(stream), next(stream)])
    stream.cancel()
    got |= dict(stream)
    assert [got[index].stop_reason for index in range(5)] == ["end", "cancelled", "cancelled", "end", "cancelled"]
    assert (got[0], got[3], len(got[1].tokens), got[2].tokens) == (want[0], want[3], len(want[0].tokens), [])
    assert 0 < len(got[4].tokens) < 30
    assert all(got[i].logprobs == want[i].logprobs[: len(got[i].tokens)] for i in range(5))
    with pytest.raises(IndexError, match="from 0 to 4, got 5"):
        stream.cancel(5)


def test_a_stream_that_is_left_gives_its_cache_to_the_next_call(device, monkeypatch):
    decoder = Decoder.from_transformers(tiny_model(), device)
    want = decoder.generate([[1], [2]], [2, 40])
    monkeypatch.delattr(workspaces, "Rounds")
    with decoder.stream([[1], [2]], [2, 40]) as stream:
        next(stream)
    assert list(stream) == []
    for _ in decoder.stream([[1], [2]], [2, 40]):
        break
    assert decoder.generate([[1], [2]], [2, 40]) == want


def test_a_stream_gives_no_result_of_two_models():
    model = tiny_model()
    stream = Decoder.from_transformers(model).stream([[1], [2]], [2, 9])
    next(stream)
    model.model.norm.weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="was written during the call"):
        next(stream)


def test_a_stream_stays_on_its_cuda_stream(cuda):
    decoder, prompts, budgets = Decoder.from_transformers(tiny_model(), cuda), [[i] for i in range(9)], range(1, 45, 5)
    want, stream, got = decoder.generate(prompts, budgets), decoder.stream(prompts, budgets), []
    for _ in prompts:
        torch.cuda._sleep(5_000_000)
        with torch.cuda.stream(torch.cuda.Stream()):
            got.append(next(stream)[1])
    assert got == want


@pytest.mark.parametrize("draft", [None, "ngram", "self"])
def test_a_failed_prompt_costs_only_itself(device, draft):
    model, prompts = tiny_model(), [[1, 2], [3] * 40 + [96], [4], *([5, i] for i in range(9))]
    sound = Decoder.from_transformers(model, device, copy=True).generate(prompts, 6)
    late = sound[2].tokens[2]
    model.model.embed_tokens.weight.data[[96, late]] = NAN
    with pytest.raises(GenerationError, match=r"prompt 1 gave NaN logits.*\.results") as raised:
        Decoder.from_transformers(model, device, max_sequences=3, cache_tokens=64).generate(
            prompts, 6, draft, adapt=False
        )
    results = pickle.loads(pickle.dumps(raised.value)).results
    assert [(r.stop_reason, r.tokens) for r in results[1:3]] == [("error", []), ("error", sound[2].tokens[:3])]
    assert "NaN" in results[2].error
    spared = [i for i, result in enumerate(sound) if not {96, late} & {*prompts[i], *result.tokens}]
    assert len(spared) > 5
    assert [results[i] for i in spared] == [sound[i] for i in spared]


def test_a_prompt_that_cannot_fit_is_refused_before_any_work(device, plans, monkeypatch):
    model = tiny_model()
    decoder = Decoder.from_transformers(model, device, cache_tokens=64)
    message = "prompt 1 cannot fit: with 60 tokens and up to 6 new ones it needs a cache of 65 tokens.*room for 64"
    with pytest.raises(ValueError, match=message):
        decoder.stream([[1], [2] * 60], 6)
    with pytest.raises(ValueError, match="prompt 0 cannot fit"):
        decoder.score([[2] * 66])
    monkeypatch.setattr(workspaces, "free_bytes", lambda _: 512 * 70)
    with pytest.raises(ValueError, match=f"{message}.*MB are free, and a token takes 512 bytes"):
        Decoder.from_transformers(model, device).generate([[1], [2] * 60], 6)
    assert plans == []
    assert decoder.generate([[2] * 60] * 3, 5) == Decoder.from_transformers(model, device).generate([[2] * 60] * 3, 5)


def test_the_cache_is_what_a_call_can_use_as_far_as_memory_is_free(device, monkeypatch):
    model, prompts = tiny_model(), [[i] for i in range(64)]
    roomy, tight = (Decoder.from_transformers(model, device) for _ in range(2))
    want = roomy.generate(prompts, 32)
    monkeypatch.setattr(workspaces, "free_bytes", lambda _: 600_000)
    assert tight.generate(prompts, 32) == want
    [large], [small] = ([space.rounds for space in each._engine.workspaces._idle] for each in (roomy, tight))
    assert 64 * 2 <= large.pages <= 64 * 3
    assert 200_000 < sum(side.nbytes for layer in small._cache for side in layer) < 300_000


def test_the_cache_can_be_given_back(device):
    def held():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    decoder, prompts = Decoder.from_transformers(tiny_model(), device), [random_ids(900) for _ in range(9)]
    before, want = held(), decoder.generate(prompts, 3)
    cache = weakref.ref(decoder._engine.workspaces._idle[0].rounds._cache[0][0].untyped_storage())
    decoder.release_cache()
    assert cache() is None
    assert torch.cuda.memory_reserved() <= before
    assert decoder.generate(prompts, 3) == want


def test_scores_are_log_probs_over_logits(device, dtype, plans):
    decoder = Decoder.from_transformers(tiny_model("gemma3"), device, dtype)
    texts, heats = [random_ids(count) for count in (1, 2, 700, 33, CONTEXT + 1)], [1, 0.5, 1, 2.0, 0.7]
    scores = decoder.score(texts, heats)
    assert max(plan.logit_rows for plan in plans) == 512
    assert (scores[0].shape, scores[0].dtype, decoder.score([])) == ((0,), torch.float32, [])
    for text, heat, score in zip(texts[1:], heats[1:], scores[1:], strict=True):
        assert_same_bits(score, samebits.log_probs(decoder.logits(text[:-1]), ints(text[1:]), temperature=heat))


@pytest.mark.parametrize("at_temperature", [False, True])
def test_scores_have_the_bits_of_a_rollout(device, at_temperature):
    decoder = Decoder.from_transformers(tiny_model(), device, torch.bfloat16)
    options = {"temperature": 0.7, "top_k": 5, "frequency_penalty": 1.0, "logprobs_at_temperature": at_temperature}
    results = decoder.generate([random_ids(20), [3]], 20, "ngram", adapt=False, n=2, **options)
    scores = decoder.score([r.prompt_tokens + r.tokens for r in results], 0.7 if at_temperature else 1)
    assert [score[-20:].tolist() for score in scores] == [result.logprobs for result in results]


@pytest.mark.slow
def test_host_work_and_memory_grow_no_faster_than_the_prompts():
    """Host work is counted in lines of Python that run. bench/engine_host.py has the times."""
    decoder = Decoder.from_transformers(tiny_model(num_hidden_layers=1), copy=True)

    def cost(count):
        prompts, lines = [[i % VOCAB, i // VOCAB % VOCAB] * (1 + i % 11) for i in range(count)], [0]

        def count_line(*_):
            lines[0] += 1
            return count_line

        tracemalloc.start()
        sys.settrace(count_line)
        try:
            decoder.generate(prompts, [1 + i % 3 for i in range(count)])
            return lines[0], tracemalloc.get_traced_memory()[1], decoder._engine.workspaces._idle[0].rounds.pages
        finally:
            sys.settrace(None)
            tracemalloc.stop()

    (lines, memory, pages), (more_lines, more_memory, more_pages) = cost(1000), cost(10_000)
    assert more_lines < 10.2 * lines
    assert more_memory < 11 * memory
    assert more_pages == pages
