"""The models, batches and calls that the tests of the transformers patch share."""

import pytest
import torch
import transformers

from samebits.integrations.transformers import patch, register
from tiny_models import tiny_model

_GEMMA = {"head_dim": 16, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
_LATENT = {
    "num_key_value_heads": 6, "q_lora_rank": 16, "kv_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8,
    "v_head_dim": 16,
}  # fmt: skip
DENSE = {
    "llama": {},
    "qwen3": {},
    "mistral window": {"sliding_window": 70},
    "qwen2 window": {},
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 7},
    "gemma3_text": _GEMMA,
    "deepseek_v3": _LATENT | {"first_k_dense_replace": 2},
    "minicpm3": _LATENT | {"v_head_dim": 40},  # values larger than keys, where DeepSeek's are smaller
}
MODELS = DENSE | {
    "gpt_oss": {**_GEMMA, "num_local_experts": 3, "num_experts_per_tok": 2, "experts_implementation": "eager"},
    "gpt2": {"bos_token_id": 0},
}
LLAMA4 = {"head_dim": 16, "moe_layers": [], "intermediate_size_mlp": 64}
PROMPT = [5, 6, 7, 8]


@pytest.fixture(autouse=True)
def inference():
    """Applies to every test of a file that imports it."""
    register()
    with torch.no_grad():
        yield


def model_on(device, family="llama", attention="eager", **changes):
    if family == "minicpm3" and family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this version of transformers has no {family}")
    model = tiny_model(family, **MODELS.get(family, {}) | changes).to(device)
    model.set_attn_implementation(attention)
    return model


def patched_on(device, family="llama", **changes):
    model = model_on(device, family, **changes)
    assert patch(model) == []
    return model


def left_padded(prompts, pad=0):
    width = max(map(len, prompts))
    ids = torch.tensor([[pad] * (width - len(prompt)) + prompt for prompt in prompts])
    return {"input_ids": ids, "attention_mask": (torch.arange(width).flip(0) < lengths_of(prompts)).long()}


def lengths_of(prompts):
    return torch.tensor([len(prompt) for prompt in prompts])[:, None]


def generated_logits(model, prompts, steps=6, **options):
    """[B, steps, vocab], as `generate` saw them."""
    result = model.generate(
        **left_padded(prompts), max_new_tokens=steps, do_sample=False, pad_token_id=0, output_logits=True,
        return_dict_in_generate=True, disable_compile=True, **options,
    )  # fmt: skip
    return torch.stack(result.logits, 1)[:, :steps]


def step_logits(model, ids, cache, mask=None):
    return model(ids, mask, None, cache).logits  # by position, since the cache's keyword depends on the version


def logits_in_passes(model, ids, counts, cache=None):
    cache = cache or transformers.DynamicCache(config=model.config)
    return torch.cat([step_logits(model, part, cache) for part in ids.split(counts, 1)], 1)
