"""vLLM's engine gives a Decoder's bits."""

import random

import pytest
import torch
import transformers
from safetensors.torch import save_file

import vllm_runs
from samebits import Decoder
from samebits.integrations.vllm._options import DRAFTERS, EAGLES
from tiny_models import VOCAB, tiny_model, with_vision
from vllm_runs import SMALL, needs_vllm

pytestmark = [needs_vllm, pytest.mark.slow]
CHOICES = {
    "temperature": [0, 0.7, 1.5], "top_k": [0, 0, 9], "top_p": [1, 1, 0.8], "min_p": [0, 0, 0.1],
    "repetition_penalty": [1, 1, 1.4], "presence_penalty": [0, 0, -2.0], "frequency_penalty": [0, 0, 0.3],
    "seed": range(99), "n": [1, 1, 2], "max_tokens": [1, 9, 40], "logprobs": [0, 0, 3],
}  # fmt: skip
SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
# So few pages and rows that prompts are chunked, and requests preempted.
TIGHT = {
    "max_model_len": 128,
    "max_num_batched_tokens": 48,
    "max_num_seqs": 12,
    "block_size": 16,
    "num_gpu_blocks_override": 20,
}


def drawn_requests(count):
    rng, requests = random.Random(0), []
    stem = [rng.randrange(VOCAB) for _ in range(40)]
    for _ in range(count):
        settings = {name: rng.choice(values) for name, values in CHOICES.items()}
        settings["n"] = settings["n"] if settings["temperature"] else 1  # vLLM refuses more
        requests.append(
            [stem[: rng.choice([0, 20, 40])] + rng.choices(range(VOCAB), k=rng.randint(1, 9)) * 3, settings]
        )
    return requests


def run_engine(tmp_path, device, model, calls, **options):
    model.save_pretrained(tmp_path / "model")
    engine = {"model": str(tmp_path / "model"), "skip_tokenizer_init": True, **SMALL, **TIGHT, **options}
    return vllm_runs.run(tmp_path, device, {"engine": engine, "calls": calls})


def assert_as_the_decoder(decoder, requests, results):
    wanted = []
    for prompt, settings in requests:
        own = {name: value for name, value in settings.items() if name not in ("max_tokens", "logprobs")}
        wanted += decoder.generate([prompt], settings["max_tokens"], top_logprobs=settings["logprobs"], **own)
    for got, want in zip(results, wanted, strict=True):
        assert got["tokens"] == want.tokens
        tops = want.top_logprobs or [{}] * len(want.tokens)
        for listed, token, logprob, top in zip(got["logprobs"], want.tokens, want.logprobs, tops, strict=True):
            assert {int(each): value for each, (value, _) in listed.items()} == top | {token: logprob}


@pytest.mark.parametrize("family", ["qwen3", "gemma3"])
def test_a_crowded_engine_has_the_decoders_bits(device, tmp_path, family):
    model, requests = tiny_model(family).bfloat16(), drawn_requests(40)
    prompt, greedy = list(range(70)), {"temperature": 0, "max_tokens": 6}
    others = [
        [prompt, greedy | {"prompt_logprobs": 2}],
        [prompt, greedy | {"logprob_token_ids": [5, 2]}],
        [prompt, greedy | {"logit_bias": {7: 100}}],
        [prompt, greedy | {"allowed_token_ids": [3, 4], "min_tokens": 2, "stop_token_ids": [4]}],
        *[[prompt, {"temperature": 2.0, "max_tokens": 20}]] * 2,
    ]
    requests[0][1] |= {"seed": 2**63 - 1, "n": 2, "temperature": 1.0}  # the second sample's seed is no int64
    answer = run_engine(tmp_path, device, model, [requests, [*others, *requests[:5]]])
    assert answer["counts"]["vllm:num_preemptions"] > 0
    assert answer["counts"]["vllm:prefix_cache_hits"] > 0
    decoder, (crowd, second) = Decoder.from_transformers(model, device), answer["results"]
    assert_as_the_decoder(decoder, requests, crowd)
    assert_as_the_decoder(decoder, requests[:5], second[len(others) :])

    scored, named, biased, masked, unseeded, unseeded_too = second[: len(others)]
    logprobs = [listed[str(token)][0] for listed, token in zip(scored["prompt_logprobs"][1:], prompt[1:], strict=True)]
    assert logprobs == decoder.score([prompt])[0].tolist()
    for token in (5, 2):
        assert named["logprobs"][0][str(token)][0] == decoder.score([[*prompt, token]])[0][-1]
    assert biased["tokens"] == [7] * 6
    assert (masked["tokens"][:2], set(masked["tokens"]) - {3, 4}) == ([3, 3], set())
    assert unseeded["tokens"] != unseeded_too["tokens"]


@pytest.mark.parametrize("family", ["qwen3 moe", "qwen3.5 moe"])
def test_experts_and_states(device, tmp_path, family):
    layers = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "linear_attention", "full_attention"]}
    model = (with_vision(tiny_model(family, **layers)) if "3.5" in family else tiny_model(family)).bfloat16()
    requests = drawn_requests(24)
    answer = run_engine(tmp_path, device, model, [requests], num_gpu_blocks_override=14)
    assert answer["counts"]["vllm:num_preemptions"] > 0
    assert_as_the_decoder(Decoder.from_transformers(model, device), requests, answer["results"][0])


def test_rejected_drafts_leave_a_state_alone(cuda, tmp_path):
    model, requests = tiny_model("qwen3.5").bfloat16(), drawn_requests(80)
    drafting = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3, "prompt_lookup_min": 1}
    answer = run_engine(tmp_path, cuda, model, [requests], speculative_config=drafting)
    assert_as_the_decoder(Decoder.from_transformers(model, cuda), requests, answer["results"][0])
    counts = answer["counts"]
    assert 0 < counts["vllm:spec_decode_num_accepted_tokens"] < counts["vllm:spec_decode_num_draft_tokens"]


@pytest.mark.parametrize("ranks", [2, 4])
def test_tensor_parallel_ranks_have_the_bits_of_one(tmp_path, ranks):
    model, requests, cpu = (
        tiny_model("qwen2 window", num_attention_heads=8).bfloat16(),
        drawn_requests(8),
        torch.device("cpu"),
    )
    answer = run_engine(tmp_path, cpu, model, [requests], tensor_parallel_size=ranks)
    assert_as_the_decoder(Decoder.from_transformers(model, cpu), requests, answer["results"][0])


def save_random_eagle(folder, target, method):
    """One layer of the target's sizes, with no embedding or head of its own."""
    config = transformers.LlamaConfig(**{name: getattr(target.config, name) for name in SIZES}, num_hidden_layers=1)
    hidden, layer = config.hidden_size, transformers.LlamaModel(config).layers[0].state_dict()
    if method == "eagle":
        del layer["input_layernorm.weight"]
        tensors = {"fc.weight": torch.randn(hidden, 2 * hidden)}
    else:
        layer |= {name: layer[name].repeat(1, 2) for name in (f"self_attn.{part}_proj.weight" for part in "qkv")}
        layer["hidden_norm.weight"] = torch.ones(hidden)
        tensors = {"fc.weight": torch.randn(hidden, 3 * hidden), "norm.weight": torch.ones(hidden)}
        tensors["lm_head.weight"] = target.lm_head.weight.detach().clone()
        config.eagle_aux_hidden_state_layer_ids = [0, 1, 2]
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(folder)
    tensors |= {f"layers.0.{name}": tensor for name, tensor in layer.items()}
    save_file({name: tensor.bfloat16() for name, tensor in tensors.items()}, folder / "model.safetensors")


@pytest.mark.parametrize("method", DRAFTERS)
def test_drafts_change_no_bit(cuda, tmp_path, method):
    model, requests = tiny_model("qwen3", head_dim=64).bfloat16(), drawn_requests(80)
    drafting = {"method": method, "num_speculative_tokens": 3}
    if method.startswith("ngram"):
        drafting |= {"prompt_lookup_max": 3, "prompt_lookup_min": 1}
    elif method in EAGLES:
        save_random_eagle(tmp_path / "drafter", model, method)
        drafting["model"] = str(tmp_path / "drafter")
    elif method == "draft_model":
        drafting["model"] = str(tmp_path / "model")
    answer = run_engine(tmp_path, cuda, model, [requests], speculative_config=drafting, num_gpu_blocks_override=32)
    assert_as_the_decoder(Decoder.from_transformers(model, cuda), requests, answer["results"][0])
    counts = answer["counts"]
    assert 0 < counts["vllm:spec_decode_num_accepted_tokens"] < counts["vllm:spec_decode_num_draft_tokens"]
