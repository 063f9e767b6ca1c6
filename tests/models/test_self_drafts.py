"""`draft="self"`, and the tree drafts that it shares with other draft models."""

import copy
import pickle
import random
from types import SimpleNamespace

import pytest
import torch

import samebits
from model_folders import save_byte_model
from samebits import CandidateHead, Decoder
from samebits.cli import main
from samebits.decoder import self_draft, workspaces
from samebits.decoder.pages import PAGE_SIZE
from samebits.decoder.rounds import Report, Rounds
from samebits.models.blocks import CacheSize, PassInputs, Recurrence
from samebits.models.seeds import sampling_key
from support import assert_same_bits, ints
from tiny_models import FAMILIES, factors_of, random_ids, tiny_model, trace

SETTINGS = [
    {},
    {"temperature": 0.8, "top_p": 0.95, "repetition_penalty": 1.2, "frequency_penalty": 0.3, "top_logprobs": 2},
]


@pytest.fixture
def device(engine_device):
    return engine_device


@pytest.fixture
def outcomes(monkeypatch):
    seen, hand_out = [], Report.hand_out

    def noted(report):
        finished = hand_out(report)
        seen.append(report.outcome())
        return finished

    monkeypatch.setattr(Report, "hand_out", noted)
    return seen


def stacked(cache):
    return torch.stack([torch.stack(layer) for layer in cache])


def passes(decoder, **options):
    return sum(result.passes for result in decoder.generate([[1, 2], [3]], 40, "self", adapt=False, **options))


@pytest.mark.parametrize("family", ["llama biases", "qwen2 window", "gemma3", "phi3"])
@pytest.mark.parametrize("settings", SETTINGS, ids=["greedy", "sampled"])
def test_chains_and_trees_change_no_bit(device, dtype, family, settings, outcomes):
    decoder = Decoder.from_transformers(tiny_model(family, tie_word_embeddings=False), device, dtype, cache_tokens=160)
    prompts = [random_ids(count) for count in (1, 70, 15, 32)]
    want = trace(decoder, prompts, 40, **settings)
    for tree in (False, True):
        outcomes.clear()
        got = trace(decoder, prompts, 40, "self", 3, draft_tree=tree, **settings)
        assert [result for result, _ in got] == [result for result, _ in want]
        assert_same_bits([logits for _, logits in got], [logits for _, logits in want])
        accepted, rejected, rescued = map(sum, zip(*outcomes, strict=True))
        assert (accepted > 20, rejected > 3, rescued > 0) == (True, True, tree)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_drafter_is_the_model_in_int4(family, tmp_path):
    tiny_model(family, intermediate_size=128).bfloat16().save_pretrained(tmp_path)
    decoder, want = (Decoder.from_pretrained(tmp_path, "cpu", quantize=form) for form in (None, "int4"))
    ids, rows = random_ids(9), torch.arange(9)
    inputs = PassInputs(ints(ids), rows, rows, ints([0, 9]), ints([9]), recurrence=Recurrence(ints([0]), ints([0])))
    drafter = decoder._engine.self_drafts.model_for(decoder._model, decoder._engine.workspaces)
    hidden = want._model.forward(inputs, drafter.new_cache(CacheSize(1, 9)))
    assert_same_bits(drafter.forward(inputs, drafter.new_cache(CacheSize(1, 9))), hidden)
    assert_same_bits(
        drafter.head(hidden), drafter.capped(samebits.linear(hidden, samebits.quantize(decoder.lm_head, "int4")))
    )
    assert drafter.embedding is decoder._model.embedding


@pytest.mark.parametrize("form", ["int4", "float8"])
def test_a_quantised_model_drafts_for_itself_too(device, form, tmp_path):
    tiny_model().save_pretrained(tmp_path)
    decoder = Decoder.from_pretrained(tmp_path, device, quantize=form)
    assert decoder.generate([[1, 2]], 30, "self", adapt=False) == decoder.generate([[1, 2]], 30)
    assert passes(decoder) < 60


@pytest.mark.parametrize("with_head", [False, True])
def test_the_leaves_are_the_drafters_second_guesses(device, with_head):
    """A tree takes the passes that the same drafter would, were it asked afresh for its two best at each token."""
    model = tiny_model("qwen3")
    other = copy.deepcopy(model)
    other.lm_head.weight.data += 0.1 * torch.randn_like(other.lm_head.weight)
    target, draft = (Decoder.from_transformers(each, device, torch.bfloat16) for each in (model, other))
    head = CandidateHead(factors_of(draft.lm_head), draft.lm_head, 96) if with_head else None
    [result] = target.generate([[5, 6]], 60, draft, 3, 1.0, draft_head=head, adapt=False)
    text, key = [5, 6, *result.tokens], ints(sampling_key(0, [5, 6]), torch.int64).expand(60)
    logits, positions = draft.logits(text[:-1])[1:], torch.arange(2, 62)
    best = samebits.sample(logits, key, positions)
    second = samebits.sample(logits.scatter(1, best[:, None].long(), -torch.inf), key, positions)
    right, rescued = ((guess == ints(result.tokens)).tolist() for guess in (best, second))
    done = want = 0
    while done < 60:
        drafted = min(3, 59 - done)
        chain = next((i for i in range(drafted) if not right[done + i]), drafted)
        has_leaf = done > 0 and chain < min(drafted, 59 - done - drafted)
        done, want = done + chain + 1 + (has_leaf and rescued[done + chain]), want + 1
    # A candidate head does not round its logits, so it may break a near tie the other way.
    assert result.passes == pytest.approx(want, abs=2 * with_head)
    assert result.passes < target.generate([[5, 6]], 60, draft, 3, 1.0, adapt=False, draft_tree=False)[0].passes


@pytest.mark.parametrize("tree", [False, True])
def test_the_cache_holds_none_of_the_drafters_after_a_round(device, tree, monkeypatch):
    decoder, prompt = Decoder.from_transformers(tiny_model(), device, torch.bfloat16, copy=True), random_ids(20)
    model, start, snapshots = decoder._model, Rounds.start, []

    def watched(rounds, plan, *arguments):
        if not snapshots:
            torch._foreach_zero_([side for layer in rounds._cache for side in layer])
        report = start(rounds, plan, *arguments)
        pages = plan.jobs[0].lease.pages
        snapshots.append(
            (stacked(rounds._cache)[:, :, pages].transpose(2, 3).flatten(3, 4), rounds._state.texts.lengths[0].item())
        )
        return report

    def keys_of(cache_of, text):
        rows, cache = torch.arange(len(text)), cache_of.new_cache(CacheSize(1, len(text)))
        cache_of.forward(PassInputs(ints(text), rows, rows, ints([0, len(text)]), ints([len(text)])), cache)
        return stacked(cache)[:, :, 0]

    drafter = decoder._engine.self_drafts.model_for(model, decoder._engine.workspaces)
    monkeypatch.setattr(Rounds, "start", watched)
    [result] = decoder.generate([prompt], 50, "self", temperature=1.0, adapt=False, draft_tree=tree)
    want = keys_of(model, prompt + result.tokens)
    assert 10 < len(snapshots) < 50
    # In the first layer a value depends on its token alone, so every slot tells which model wrote it, dead ones too.
    targets, drafters = (keys_of(each, list(range(97)))[0, 1, 0] for each in (model, drafter))
    assert not (targets[:, None] == drafters).all(-1).any()
    for cache, length in snapshots:
        assert_same_bits(cache[..., : length - 1, :], want[..., : length - 1, :])
        assert ((cache[0, 1, 0, :, None] == targets).all(-1).any(-1) | (cache[0, 1, 0] == 0).all(-1)).all()
    assert snapshots[-1][0].shape[3] >= 4 * PAGE_SIZE


@pytest.mark.parametrize("copies", [False, True])
def test_the_copy_follows_load_weights_in_place(device, copies, monkeypatch):
    old, new = (tiny_model("llama biases").to(device, torch.bfloat16) for _ in range(2))
    decoder, want = Decoder.from_transformers(old, copy=copies), passes(Decoder.from_transformers(new))
    passes(decoder)
    monkeypatch.delattr(workspaces, "Rounds")
    decoder.load_weights(new.state_dict())
    assert passes(decoder) == want < 60


def test_a_stale_copy_costs_only_passes(device):
    model, other = tiny_model().to(device), tiny_model().to(device)
    decoder = Decoder.from_transformers(model)
    fresh = passes(decoder)
    model.load_state_dict(other.state_dict())
    assert decoder.generate([[1, 2]], 30, "self", adapt=False) == Decoder.from_transformers(other).generate(
        [[1, 2]], 30
    )
    assert passes(decoder) > 70 > fresh
    decoder.release_cache()
    assert passes(pickle.loads(pickle.dumps(decoder))) == passes(decoder) < 60


def test_too_little_memory_for_the_copy(monkeypatch):
    decoder = Decoder.from_transformers(tiny_model())
    message = r'draft="self" needs 0\.1 MB for an int4 copy.*use draft="ngram"'
    with monkeypatch.context() as patches:
        patches.setattr(self_draft, "free_bytes", lambda _: 70_000)
        with pytest.raises(torch.OutOfMemoryError, match=message):
            decoder.stream([[1]], draft="self")
    with monkeypatch.context() as patches:
        patches.setattr("samebits.models.int4_copy.quantize", lambda *_: torch.empty(1 << 60))
        with pytest.raises(torch.OutOfMemoryError, match=message):
            decoder.stream([[1]], draft="self")
    assert passes(decoder) < 60


def test_any_mixture_of_drafts_gives_the_same_text(device, monkeypatch):
    """Adapting follows the clock, so here chance takes its place."""
    rng, chosen = random.Random(0), set()

    def choose(chooser, running, load, most_rows):
        chosen.add(draft := rng.choice([d for d in chooser._options if d.rows * max(len(running), 1) <= most_rows]))
        return draft

    monkeypatch.setattr("samebits.decoder.adapt.Chooser.choose", choose)
    decoder = Decoder.from_transformers(tiny_model("qwen2 window"), device, torch.bfloat16, cache_tokens=256)
    prompts, options = [random_ids(1 + 7 * i) for i in range(12)], {"max_new_tokens": 50, **SETTINGS[1]}
    want, repeat = decoder.generate(prompts, **options), SimpleNamespace(propose=lambda _, text, count: text[-count:])
    for draft in ("self", decoder, repeat):
        assert decoder.generate(prompts, draft=draft, **options) == want
    assert len(chosen) == 13


def test_from_the_command_line_with_a_candidate_head(tmp_path, capsys):
    save_byte_model(tmp_path)
    head = str(tmp_path / "head")
    assert main(["factorize", str(tmp_path), "-o", head, "--rank", "96", "--positions", "200", "--device", "cpu"]) == 0
    flags = ["--draft", "self", "--draft-head", head, "--no-adapt", "--check", "--max-new-tokens", "40"]
    assert main(["generate", str(tmp_path), "Hi", "--device", "cpu", *flags]) == 0
    *_, check, figures = capsys.readouterr().out.splitlines()
    assert check.startswith("check passed")
    assert float(figures.split(", ")[2].split()[0]) > 1.5
