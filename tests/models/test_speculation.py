"""Sampling, drafters and rounds, on small random models."""

import copy
import gc
import sys
from types import SimpleNamespace

import pytest
import torch

import samebits
from samebits import CandidateHead, Decoder
from samebits.decoder import capture
from samebits.decoder.draws import round_ops
from samebits.decoder.requests import Task
from samebits.decoder.scheduler import Plan
from samebits.decoder.settings import Settings
from samebits.decoder.state import DeviceState, Model
from samebits.models.seeds import sampling_key
from support import NAN, assert_same_bits, ints
from tiny_models import VOCAB, factors_of, random_ids, sentencepiece_tokenizer, tiny_model, trace

SETTINGS = [{}, {"temperature": 0.7, "top_k": 20, "top_p": 0.9}, {"temperature": 1.0}]


@pytest.fixture
def device(engine_device):
    return engine_device


@pytest.fixture
def model():
    return tiny_model("qwen3")


@pytest.fixture
def target(model, device):
    return Decoder.from_transformers(model, device, torch.bfloat16)


@pytest.fixture
def smaller(model, device):
    """The target's first layer, which agrees with it now and then."""
    first_layer = tiny_model("qwen3", num_hidden_layers=1)
    first_layer.load_state_dict(model.state_dict(), strict=False)
    return Decoder.from_transformers(first_layer, device, torch.float16)


def head_of(decoder, candidates=8):
    return CandidateHead(factors_of(decoder.lm_head), decoder.lm_head, candidates)


class Oracle:
    """Knows each prompt's whole text, and gets every `wrong_every`-th position of it wrong."""

    def __init__(self, texts, wrong_every):
        self.texts, self.wrong_every = texts, wrong_every

    def propose(self, prompt_index, tokens, count):
        text = self.texts[prompt_index]
        assert list(tokens) == text[: len(tokens)]
        return [(text[i] + (i % self.wrong_every == 0)) % VOCAB for i in range(len(tokens), len(text))]


def outcome(results):
    return [(result.tokens, result.logprobs, result.stop_reason) for result in results]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_tokens_and_logprobs_are_the_ops_over_logits(target, settings):
    prompt, seed = random_ids(9), 2**64 - 3
    [result] = target.generate([prompt], 25, seed=seed, **settings)
    logits = target.logits(prompt + result.tokens[:-1])[-25:]
    seeds, positions = ints(sampling_key(seed, prompt), torch.int64).expand(25), torch.arange(9, 34)
    assert result.tokens == samebits.sample(logits, seeds, positions, **{"temperature": 0, **settings}).tolist()
    assert_same_bits(torch.tensor(result.logprobs), samebits.log_probs(logits, ints(result.tokens)))


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.slow
def test_every_drafter_and_batch_gives_the_same_text(target, smaller, settings):
    prompts, seeds = [random_ids(count) for count in (1, 300, 5, 2)] + [[3, 4, 5] * 9], [5, 6, 7, 8, 9]
    options = {"eos_token_ids": target.generate(prompts[2:3], 9, seed=7, **settings)[0].tokens[-1], **settings}
    alone = [target.generate([ids], 24, seed=seed, **options)[0] for ids, seed in zip(prompts, seeds, strict=True)]
    assert len({len(result.tokens) for result in alone}) > 1
    oracle = Oracle([ids + result.tokens for ids, result in zip(prompts, alone, strict=True)], 4)
    for draft, count, head in (
        (None, 4, None),
        ("ngram", 3, None),
        (smaller, 1, None),
        (smaller, 4, None),
        (smaller, 4, head_of(smaller)),
        (oracle, 6, None),
        ("self", 4, None),
        ("self", 2, head_of(target)),
    ):
        results = target.generate(prompts, 24, draft, count, seed=seeds, draft_head=head, adapt=False, **options)
        assert outcome(results) == outcome(alone)
        if draft in (smaller, oracle, "self"):
            assert sum(result.passes for result in results) < sum(result.passes for result in alone)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_a_model_that_drafts_for_itself_is_always_right(target, settings):
    """So the draft model's cache, positions and noise are the target's."""
    prompts = [[7], random_ids(40), [9]]
    results = target.generate(prompts, 24, target, 3, seed=[1, 2, 3], adapt=False, **settings)
    assert [result.passes for result in results] == [6, 6, 6]
    # A candidate head does not round its logits, so it may break a near tie the other way.
    results = target.generate(
        prompts, 24, target, 3, seed=[1, 2, 3], draft_head=head_of(target, VOCAB), adapt=False, **settings
    )
    assert sum(result.passes for result in results) <= 22


def test_a_draft_model_recovers_from_a_rejection(target, smaller):
    """On the device it takes the passes of a drafter that starts afresh every round."""
    settings = {"temperature": 1.0, "seed": 4, "adapt": False, "draft_tree": False}
    prompts = [random_ids(6), [5]]

    def propose(index, tokens, count):
        text, key = list(tokens), ints(sampling_key(4, prompts[index]), torch.int64)
        for _ in range(count):
            text.append(samebits.sample(smaller.logits(text)[-1], key, ints(len(text))).item())
        return text[len(tokens) :]

    afresh = SimpleNamespace(propose=propose)
    want = target.generate(prompts, 40, afresh, 2, **settings)
    assert all(14 < result.passes < 40 for result in want)
    got = target.generate(prompts, 40, smaller, 2, **settings)
    assert (got, [result.passes for result in got]) == (want, [result.passes for result in want])


def test_a_seed_belongs_to_its_prompt(target):
    def texts(prompts, seed):
        return [result.tokens for result in target.generate(prompts, 8, temperature=1.0, seed=seed)]

    one, other = texts([[1, 2]] * 2, torch.tensor([3, 4]))
    assert one != other
    assert texts([[1, 2]] * 2, 4) == [other, other]
    assert texts([[1, 2]] * 67, [9] * 65 + [4, 3])[-2:] == [other, one]


def test_different_prompts_draw_independently(model, device):
    model.lm_head.weight.data.zero_()  # so the noise alone chooses
    decoder, prompts = Decoder.from_transformers(model, device), [[5, i] for i in range(48)]
    for seed in (0, [7] * 48):
        results = decoder.generate(prompts, 1, temperature=1, seed=seed)
        assert len({result.tokens[0] for result in results}) > 30  # 48 draws from 97 give 38 on average
        assert decoder.generate(prompts[::-1], 1, temperature=1, seed=seed) == results[::-1]


def test_a_results_seed_gives_it_again(target):
    prompts, seeds = [[1, 2], [1, 2], [3]], [2**64 - 1, 5, -(2**63)]
    results = target.generate(prompts, 8, temperature=1.0, seed=seeds)
    assert [result.seed for result in results] == seeds
    for prompt, result in zip(prompts, results, strict=True):
        assert target.generate([prompt], 8, temperature=1.0, seed=result.seed) == [result]


def test_an_end_token_inside_an_accepted_draft(target):
    [plain] = target.generate([[1]], 5, temperature=5.0)
    oracle, ends = Oracle([[1, *plain.tokens]], 99), [plain.tokens[1], VOCAB + 5]
    for budget, count, reason in ((9, 2, "end"), (1, 1, "length")):
        [result] = target.generate([[1]], budget, oracle, temperature=5.0, eos_token_ids=ends, adapt=False)
        assert (result.tokens, result.passes, result.stop_reason) == (plain.tokens[:count], 1, reason)


def test_tokens_stream_with_their_logits(target, smaller):
    streamed = [[], []]

    def keep(index, token, logits):
        streamed[index].append((token, samebits.log_probs(logits, ints(token)).item()))

    results = target.generate([[1, 2], [3]], 12, smaller, temperature=1.0, on_token=keep)
    assert streamed == [list(zip(result.tokens, result.logprobs, strict=True)) for result in results]


def test_a_call_that_was_interrupted_leaves_no_trace(target):
    want = target.generate([[1, 2]], 9, "ngram")
    with pytest.raises(ZeroDivisionError):
        target.generate([[3]], 9, "ngram", on_token=lambda *_: 1 / 0)
    assert target.generate([[1, 2]], 9, "ngram") == want


def test_a_draft_model_that_gives_nan_costs_only_time(target, model, device):
    model.lm_head.weight.data = torch.full_like(model.lm_head.weight, NAN)
    assert target.generate([[1, 2]], 9, Decoder.from_transformers(model, device)) == target.generate([[1, 2]], 9)


def test_rounds_stay_inside_their_caches(target, smaller, monkeypatch):
    monkeypatch.setenv("SAMEBITS_CHECK", "1")
    prompts = [random_ids(54), [1], random_ids(54)]
    want = outcome(target.generate(prompts, 10))
    for draft in ("ngram", smaller, "self"):
        assert outcome(target.generate(prompts, 10, draft, 7, adapt=False)) == want


@pytest.mark.parametrize(
    ("text", "draft"),
    [
        ([1, 2, 3, 9, 2, 4, 8, 1, 2], [3, 9, 2]),
        ([1, 5, 1, 6, 7, 1], [6, 7, 1]),
        ([4, 5, 4], [5, 4, 5]),
        ([1, 2, 3], [-1, -1, -1]),
        ([1], [-1, -1, -1]),
        ([0] * 1500 + [7, 8, 9, 1, 2, 3] + [8, 9, 0] * 500 + [7, 8, 9], [1, 2, 3]),
    ],
)
def test_look_up_prefers_the_longest_then_the_latest_match(device, text, draft):
    texts, lengths, drafts = ints([[6] * (len(text) + 2), [*text, 1, 1]]), ints([2, len(text)]), ints([[0] * 3] * 2)
    round_ops.look_up(drafts, texts, lengths, lengths + 1, ints([[0, -1, 0, -1], [1, -1, 0, -1]]))
    assert drafts.tolist() == [[6, 6, 6], draft]


def test_padding_rows_hold_a_real_token_and_no_slot(device, monkeypatch):
    """Rows of zeros would give the same text, more slowly."""
    monkeypatch.setattr("samebits.decoder.state.is_queued", lambda _: True)
    state, plan = DeviceState(2, 64, 3, device), Plan(3)
    plan.admitted, plan.new_pages = [(0, Task("", [7, 8], 6, None, Settings()))], [(0, 0, [2])]
    plan.jobs, plan.entries = [None], [0, -1, 0, -1]
    state.load(plan, 2, [[9]])
    inputs, _ = state.pack(Model.TARGET, state.drafts, 0, 4, 4, ints([0] * 3), False)
    got = (inputs.tokens, inputs.slots, inputs.row_offsets, inputs.seq_lens)
    assert [part.tolist() for part in got] == [[8, 9, 7, 7], [33, 34, -1, -1], [0, 2, 2], [3, 0]]


@pytest.mark.parametrize(("ours", "theirs"), [(264, 320), (320, 264), (320, 320)])
def test_a_draft_model_needs_only_the_shared_ids_to_agree(device, monkeypatch, ours, theirs):
    monkeypatch.setenv("SAMEBITS_CHECK", "1")
    whole = tiny_model(vocab_size=320)

    def decoder(vocab_size):
        model = copy.deepcopy(whole)
        model.resize_token_embeddings(vocab_size)
        return Decoder.from_transformers(model, device, torch.bfloat16, tokenizer=sentencepiece_tokenizer())

    target, draft = decoder(ours), decoder(theirs)
    if ours == 320:
        target.tokenizer.add_tokens(["<tool>"])
    prompts, options = [[1, ours - 1, ours - 1], [1, 260, 263]], {"temperature": 1.0, "eos_token_ids": []}
    plain = trace(target, prompts, 24, **options)
    for head in (None, head_of(draft, 64)):
        drafted = trace(target, prompts, 24, draft, draft_head=head, **options)
        for (result, logits), (want, want_logits) in zip(drafted, plain, strict=True):
            assert (result.tokens, result.text) == (want.tokens, want.text)
            assert_same_bits(logits, want_logits)
        assert sum(result.passes for result, _ in drafted) < 44
        if head is None and ours <= theirs:  # the same model, which never drafts what the target lacks
            assert [result.passes for result, _ in drafted] == [5, 5]


def test_bad_drafts():
    def decoder(tokens=None, **changes):
        tokenizer = tokens and SimpleNamespace(get_vocab=lambda: tokens)
        return Decoder.from_transformers(tiny_model(**changes), tokenizer=tokenizer)

    def proposing(proposal):
        return SimpleNamespace(propose=lambda *_: proposal)

    target = decoder({"a": 0, "b": 1})
    for options, error, message in (
        ({"draft": decoder({"a": 1, "b": 0})}, ValueError, "gives the ids other meanings: 0 is 'b' there and 'a' here"),
        (
            {"draft": decoder(hidden_size=48), "draft_head": head_of(target)},
            ValueError,
            "made from the drafting model's",
        ),
        ({"draft": target, "draft_head": "file"}, TypeError, "draft_head needs to be a CandidateHead, got str"),
        ({"draft": proposing([VOCAB])}, ValueError, "proposed the id 97, outside the vocabulary of 97"),
        ({"draft": proposing(None)}, TypeError, "a flat list of token ids, got None"),
    ):
        with pytest.raises(error, match=message):
            target.generate([[1]], 5, adapt=False, **options)


@pytest.fixture
def _only_new_objects():
    """Hides what other tests left from the collector, such as a compiler's tensors of symbolic size."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.slow
@pytest.mark.usefixtures("_only_new_objects")
def test_memory_does_not_grow_over_a_thousand_calls(target, smaller, device):
    def held():
        gc.collect()
        tensors = [item for item in gc.get_objects() if issubclass(type(item), torch.Tensor)]
        storages = {tensor.untyped_storage()._cdata: tensor.untyped_storage().nbytes() for tensor in tensors}
        return sum(storages.values()), torch.cuda.memory_allocated() if device.type == "cuda" else 0

    sizes = (
        torch.randint(0, 1000, (150, 2)).tolist() * 8
    )  # the first turn grows the cache, and the second has every graph
    marks, blocks = [], []
    for call, (length, budget) in enumerate(sizes):
        prompts = [[call % VOCAB] * (1 + length % (70 if call % 10 == 0 else 5))] * (1 + call // 50 % 3)
        target.generate(
            prompts, 1 + budget % 3, (None, "ngram", smaller)[call % 3], temperature=call % 2, seed=call, adapt=False
        )
        if call in (299, 1199):
            marks.append(held())
            blocks.append(sys.getallocatedblocks())
    assert marks[1][0] <= marks[0][0]
    assert marks[1][1] <= marks[0][1]
    assert blocks[1] - blocks[0] < 850  # under one Python object a call


@pytest.mark.parametrize("draft", [None, "ngram", "model", "self"])
def test_a_round_is_one_graph_that_later_calls_reuse(cuda, model, draft, monkeypatch):
    decoder = Decoder.from_transformers(model, cuda, torch.bfloat16)
    drafter = decoder if draft == "model" else draft
    decoder.generate([[1, 2, 3]], 30, drafter, adapt=False)
    replays, replay = [], capture.Graph.replay
    monkeypatch.setattr(capture.Graph, "replay", lambda graph: replays.append(replay(graph)))
    monkeypatch.delattr(capture.Arena, "capture")
    with torch.profiler.profile() as profile:
        [result] = decoder.generate([[4, 5, 6]], 20, drafter, temperature=0.8, top_k=9, top_p=0.9, seed=3, adapt=False)
    events = profile.events()
    assert len(replays) - result.passes in ((0,) if draft is None else (0, 1))
    # Outside the graphs, two kernels write what a plan changed: the prompt, the entries, and a second page.
    assert sum("LaunchKernel" in event.name for event in events) <= 2 * 3
