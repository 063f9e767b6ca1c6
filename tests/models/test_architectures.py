"""The promise, for the architectures with experts, states, latents or shared keys."""

import copy
import json
import random

import pytest
import torch
import transformers

from samebits import Decoder
from samebits.decoder import workspaces
from samebits.models.blocks import CacheSize
from support import assert_same_bits
from tiny_models import MODERN, VOCAB, random_ids, tiny_model, trace, with_vision


def assert_same_traces(got, want):
    for (result, logits), (want_result, want_logits) in zip(got, want, strict=True):
        assert (result.tokens, result.logprobs) == (want_result.tokens, want_result.logprobs)
        assert_same_bits(logits, want_logits)


class SometimesRight:
    def __init__(self, prompts, traces):
        self.texts = [prompt + result.tokens for prompt, (result, _) in zip(prompts, traces, strict=True)]
        self.rng = random.Random(0)

    def propose(self, index, tokens, count):
        right = self.texts[index][len(tokens) :][: self.rng.randint(0, count)]
        return [*right, *[(self.texts[index][len(tokens) + len(right)] + 1) % VOCAB] * count][
            : self.rng.randint(0, count)
        ]


@pytest.mark.parametrize("family", MODERN)
def test_chunks_of_any_size(device, dtype, family):
    decoder, ids = Decoder.from_transformers(tiny_model(family), device, dtype), random_ids(70)
    whole = decoder.logits(ids)
    for rows in (1, 2, 5, 17):
        assert_same_bits(decoder.logits(ids, rows), whole, f"with {rows} rows a pass")


@pytest.mark.parametrize("family", MODERN)
def test_batches_eviction_and_drafts(device, family):
    model, stem = tiny_model(family).to(device, torch.bfloat16), random_ids(40)
    prompts = [stem, stem + random_ids(9), [5], [3, 4, 5] * 9, random_ids(2), stem]
    decoder, options = Decoder.from_transformers(model, copy=True), {"temperature": 0.8, "seed": 3}
    alone = [trace(decoder, [prompt], 24, **options)[0] for prompt in prompts]
    for prompt, (result, logits) in zip(prompts, alone, strict=True):
        assert_same_bits(decoder.logits(prompt + result.tokens[:-1])[-24:], logits)
    crowded = Decoder.from_transformers(model, cache_tokens=112, max_sequences=4)
    twin = copy.deepcopy(decoder)
    for draft in (None, "ngram", "self", twin, SometimesRight(prompts, alone)):
        for each in (decoder, crowded):
            assert_same_traces(traces := trace(each, prompts, 24, draft, 3, **options), alone)
            if draft is twin and each is decoder:  # so the draft model's own cache went back rightly too
                assert [result.passes for result, _ in traces] == [6] * len(prompts)


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3.5 moe"])
def test_a_hybrid_drafts_for_a_model_that_rejects_it(device, family):
    """After each rejection, its drafts are those that it makes from the text alone."""
    model = tiny_model(family).to(device)
    with torch.no_grad():
        (other := copy.deepcopy(model)).lm_head.weight.add_(torch.randn_like(model.lm_head.weight), alpha=0.05)
    target, draft, prompt = Decoder.from_transformers(model), Decoder.from_transformers(other), random_ids(9)

    class Afresh:
        def propose(self, _, tokens, count):
            return draft.generate([list(tokens)], count)[0].tokens

    [got], [want] = (target.generate([prompt], 40, each, 3, adapt=False) for each in (draft, Afresh()))
    assert (got.tokens, got.passes) == (want.tokens, want.passes)
    assert 10 < got.passes < 40


def test_states_that_do_not_all_fit_take_turns(device, monkeypatch):
    decoder, prompts = Decoder.from_transformers(tiny_model("qwen3.5"), device), [random_ids(5) for _ in range(8)]
    want = decoder.generate(prompts, 9)
    decoder.release_cache()
    state = decoder._model.cache_bytes(CacheSize(0, 16))
    monkeypatch.setattr(workspaces, "share_for_cache", lambda *_: 6 * state)
    assert decoder.generate(prompts, 9) == want
    assert decoder._engine.workspaces._idle[0].rounds.slots == 5  # the keys take less than one state


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3.5 moe"])
def test_the_makers_checkpoints_hold_a_vision_model(tmp_path, family):
    model, ids = with_vision(tiny_model(family)), random_ids(20)
    model.save_pretrained(tmp_path)
    got = Decoder.from_pretrained(tmp_path, "cpu").logits(ids)
    assert_same_bits(got, Decoder.from_transformers(model).logits(ids))
    torch.testing.assert_close(got, model(torch.tensor([ids])).logits[0].detach(), atol=1e-4, rtol=0)


def test_weights_and_adapters_under_the_vision_models_names(tmp_path):
    peft, ids = pytest.importorskip("peft"), random_ids(20)
    old, new = (with_vision(tiny_model("qwen3.5")) for _ in range(2))
    old.save_pretrained(tmp_path / "base")
    (decoder := Decoder.from_pretrained(tmp_path / "base", "cpu")).load_weights(new.state_dict())
    assert_same_bits(decoder.logits(ids), Decoder.from_transformers(new).logits(ids))
    adapted = peft.get_peft_model(old, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    loaded = Decoder.from_pretrained(tmp_path / "base", "cpu", adapter=tmp_path / "adapter")
    assert_same_bits(loaded.logits(ids), Decoder.from_transformers(adapted).logits(ids))


def test_gemmas_placeholders_are_embedded_as_padding(device):
    model, ids = tiny_model("gemma4").to(device), [3, 90, 4, 91, 92, 5]
    model.config.image_token_id, model.config.video_token_id, model.config.audio_token_id = 90, 91, 92
    want = model(torch.tensor([ids])).logits[0].detach()
    torch.testing.assert_close(Decoder.from_transformers(model).logits(ids), want, atol=1e-3, rtol=0)


@pytest.mark.parametrize("settings", [{}, {"quantization_config": {"quant_method": "fp8"}}], ids=["plain", "quantised"])
def test_deepseeks_further_layers_are_left_out(tmp_path, settings):
    tiny_model("deepseek", num_hidden_layers=3).bfloat16().save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | settings | {"num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
    assert len(Decoder.from_pretrained(tmp_path, "cpu").config.windows) == 2
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1, "num_nextn_predict_layers": 1}))
    with pytest.raises(ValueError, match=r"unknown tensor model\.layers\.2"):
        Decoder.from_pretrained(tmp_path, "cpu")


@pytest.mark.parametrize(
    ("family", "setting"),
    [
        ("deepseek", {"kv_lora_rank": 520}),
        ("deepseek", {"scoring_func": "softmax"}),
        ("deepseek", {"n_group": 5}),
        ("qwen3.5", {"linear_key_head_dim": 136}),
        ("qwen3.5", {"linear_conv_kernel_dim": 5}),
        ("gemma4 moe", {"use_bidirectional_attention": "all"}),
    ],
    ids=str,
)
def test_settings_that_the_blocks_lack_are_named(family, setting):
    with pytest.raises(ValueError, match=r"the setting (is_causal|{})=".format(*setting)):
        Decoder.from_transformers(tiny_model(family, **setting))


def test_deepseeks_router_keeps_float32(tmp_path):
    (model := tiny_model("deepseek")).save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    shared, name = Decoder.from_transformers(loaded), "model.layers.1.mlp.gate.e_score_correction_bias"
    assert shared.shares_weights
    for decoder in (shared, Decoder.from_pretrained(tmp_path, "cpu", "bfloat16")):
        assert_same_bits(decoder._model.named_weights()[name], model.state_dict()[name])
