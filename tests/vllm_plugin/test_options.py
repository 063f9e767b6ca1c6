"""When the plugin is on, and what stops its start."""

import os
from importlib.metadata import entry_points

import pytest
import torch
import transformers

import vllm_runs
from samebits import Decoder
from samebits.integrations.vllm import _options
from samebits.integrations.vllm._drafts import accepted
from samebits.models.blocks import CacheSize, PassInputs
from support import ints
from tiny_models import tiny_model
from vllm_runs import needs_vllm


@pytest.mark.parametrize(("value", "is_on"), [(None, False), ("", False), ("0", False), ("1", True), ("true", True)])
def test_the_entry_point_changes_nothing_unless_asked(monkeypatch, value, is_on):
    monkeypatch.setattr(os, "environ", {} if value is None else {"SAMEBITS_VLLM": value})
    [entry] = entry_points(group="vllm.platform_plugins", name="samebits")
    assert (entry.load()() is not None) == is_on


def test_an_untested_version_needs_the_override(monkeypatch):
    monkeypatch.setattr(_options, "version", lambda _: "0.36.0+cu129")
    _options.require_tested_version()
    monkeypatch.setattr(_options, "version", lambda _: "0.37.1")
    with pytest.raises(ValueError, match=r"vLLM 0\.37\.1 is untested.*SAMEBITS_VLLM_UNTESTED=1"):
        _options.require_tested_version()
    monkeypatch.setenv("SAMEBITS_VLLM_UNTESTED", "1")
    _options.require_tested_version()


def test_a_draft_counts_up_to_its_first_wrong_token(device):
    """The requests have no draft, a right one, one that is wrong in the middle, and a short right one."""
    picks, tokens = ints([1, 2, 3, 4, 5, 6, 7, 8, 9, 2, 3]), ints([0, 1, 2, 3, 4, 5, 6, 0, 8, 9, 2])
    sampled, counts = accepted(picks, tokens, ints([0, 1, 5, 9, 11]), 3)
    assert [row[:count] for row, count in zip(sampled.tolist(), counts, strict=True)] == [
        [1],
        [2, 3, 4, 5],
        [6, 7],
        [2, 3],
    ]


@needs_vllm
@pytest.mark.slow
def test_what_would_break_the_promise_is_refused_by_name(tmp_path):
    tiny_model().save_pretrained(tmp_path / "llama")
    tiny_model("phi3 longrope").save_pretrained(tmp_path / "phi3")
    tiny_model(hidden_act="gelu").save_pretrained(tmp_path / "gelu")
    tiny_model("deepseek").save_pretrained(tmp_path / "deepseek")
    transformers.GPT2Config(architectures=["GPT2LMHeadModel"]).save_pretrained(tmp_path / "gpt2")
    refusals = {
        None: {},
        "architecture GPT2LMHeadModel": {"model": str(tmp_path / "gpt2")},
        "DeepSeek-V3 and Gemma 4": {"model": str(tmp_path / "deepseek")},
        "hidden_act=gelu": {"model": str(tmp_path / "gelu")},
        "max_model_len=1024 is past the 512": {"model": str(tmp_path / "phi3"), "max_model_len": 1024},
        "runner_type=pooling": {"runner": "pooling"},
        "lora_config": {"enable_lora": True},
        "cache_dtype=fp8": {"kv_cache_dtype": "fp8"},
        "logprobs_mode=processed_logprobs": {"logprobs_mode": "processed_logprobs"},
        "pipeline_parallel_size=2": {"pipeline_parallel_size": 2},
        "3 ranks cannot share 6 query heads and 2 KV heads": {"tensor_parallel_size": 3},
        "hf_overrides": {"hf_overrides": {"rms_norm_eps": 0.1}},
        "worker_cls=my.Worker": {"worker_cls": "my.Worker"},
    }
    configs = [{"model": str(tmp_path / "llama"), "skip_tokenizer_init": True} | each for each in refusals.values()]
    for words, error in zip(refusals, vllm_runs.run(tmp_path, torch.device("cpu"), {"configs": configs}), strict=True):
        assert error is None if words is None else words in error.partition("samebits' vLLM plugin")[2], error


def test_eagle_gets_the_states_between_layers():
    model, ids = tiny_model(num_hidden_layers=4), list(range(9))
    ours = Decoder.from_transformers(model, "cpu")._model
    inputs = PassInputs(ints(ids), torch.arange(9), torch.arange(9), ints([0, 9]), ints([9]))
    _, tapped = ours.tapped_forward(inputs, ours.new_cache(CacheSize(1, 16)), (0, 1, 3))
    states = model(torch.tensor([ids]), output_hidden_states=True).hidden_states
    torch.testing.assert_close(tapped, [states[number][0] for number in (0, 1, 3)], atol=1e-3, rtol=1e-4)
