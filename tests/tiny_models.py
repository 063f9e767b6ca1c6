"""Small random transformers models of each family, and the name of the real one."""

import copy
import os
from itertools import pairwise

import torch
import transformers

from samebits import Factors
from samebits.factors.file import head_fingerprint

REAL_MODEL = os.environ.get("SAMEBITS_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
VOCAB, CONTEXT = 97, 1024

_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
_YARN = {"factor": 4.0, "original_max_position_embeddings": 256}
_LONG = {
    "rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5], "long_factor": [4.0] * 6,
}  # fmt: skip
_PHI3_CODE = {"AutoModelForCausalLM": "microsoft/Phi-3-mini-4k-instruct--modeling_phi3.Phi3ForCausalLM"}
_GEMMA3 = {
    "head_dim": 32,
    "query_pre_attn_scalar": 50,
    "sliding_window": 11,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
        "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    },
}
_QWEN3_MOE = {
    "head_dim": 32, "num_experts": 9, "num_experts_per_tok": 3, "moe_intermediate_size": 64, "mlp_only_layers": [0],
}  # fmt: skip
_GPT_OSS = {
    "head_dim": 16, "sliding_window": 12, "num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 40,
    "swiglu_limit": 1.5, "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e5, "truncate": False, **_YARN},
}  # fmt: skip
_QWEN3_5 = {
    "head_dim": 32, "linear_key_head_dim": 24, "linear_value_head_dim": 16, "linear_num_key_heads": 2,
    "linear_num_value_heads": 4, "layer_types": ["linear_attention", "full_attention"],
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
}  # fmt: skip
_QWEN3_5_MOE = _QWEN3_5 | {
    "layer_types": ["full_attention", "linear_attention"], "num_experts": 7, "num_experts_per_tok": 3,
    "moe_intermediate_size": 48, "shared_expert_intermediate_size": 40,
}  # fmt: skip
_DEEPSEEK = {
    "num_key_value_heads": 6, "q_lora_rank": 64, "kv_lora_rank": 256, "qk_nope_head_dim": 16, "qk_rope_head_dim": 64,
    "v_head_dim": 24, "first_k_dense_replace": 1, "n_routed_experts": 12, "n_group": 4, "topk_group": 2,
    "num_experts_per_tok": 3, "moe_intermediate_size": 32, "rms_norm_eps": 1e-2,
    "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0, **_YARN},
}  # fmt: skip
_GEMMA4 = {
    "head_dim": 16, "global_head_dim": 32, "sliding_window": 11, "layer_types": ["sliding_attention", "full_attention"],
    "final_logit_softcapping": 3.0, "vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 0,
}  # fmt: skip
_GEMMA4_SMALL = _GEMMA4 | {
    "num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 24, "use_double_wide_mlp": True,
}  # fmt: skip
_GEMMA4_MOE = _GEMMA4 | {
    "attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True, "num_experts": 6,
    "top_k_experts": 2, "moe_intermediate_size": 40,
}  # fmt: skip
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 28}
FAMILIES = {
    "llama": ("llama", {}),
    "llama3 tied": (
        "llama",
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **_LLAMA3}, "tie_word_embeddings": True},
    ),
    "llama biases": (
        "llama",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "head_dim": 40,
            "rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0},
        },
    ),
    "qwen2 yarn": ("qwen2", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, **_YARN}}),
    "qwen2 window": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 24}),
    "mistral window": ("mistral", {"sliding_window": 20}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 40}),
    "qwen3 moe": ("qwen3_moe", _QWEN3_MOE),
    "gemma3": ("gemma3_text", _GEMMA3),
    "gemma3 vision": ("gemma3", _GEMMA3),
    "gpt-oss": ("gpt_oss", _GPT_OSS),
    "qwen3.5": ("qwen3_5_text", _QWEN3_5 | {"linear_key_head_dim": 128, "linear_value_head_dim": 64}),
    "qwen3.5 moe": ("qwen3_5_moe_text", _QWEN3_5_MOE),
    "deepseek": ("deepseek_v3", _DEEPSEEK),
    "deepseek narrow": (
        "deepseek_v3",
        _DEEPSEEK | {"q_lora_rank": None, "kv_lora_rank": 24, "qk_rope_head_dim": 8, "rope_interleave": False},
    ),
    "gemma4": ("gemma4", _GEMMA4_SMALL),
    "gemma4 moe": ("gemma4_text", _GEMMA4_MOE),
    "phi3": ("phi3", {"pad_token_id": None, "sliding_window": 50, "auto_map": _PHI3_CODE}),
    "phi3 longrope": (
        "phi3",
        {"pad_token_id": None, "original_max_position_embeddings": 512, "rope_parameters": _LONG},
    ),
}
MODERN = [
    "mixtral", "qwen3 moe", "gpt-oss", "qwen3.5", "qwen3.5 moe", "deepseek", "deepseek narrow", "gemma4", "gemma4 moe",
]  # fmt: skip


def tiny_model(family="llama", **changes):
    """Every parameter is random, norms and biases too, so that none can be left out unnoticed."""
    model_type, settings = FAMILIES.get(family, (family, {}))
    sizes = {"hidden_size": 96, "intermediate_size": 136, "num_attention_heads": 6, "num_key_value_heads": 2}
    common = {"vocab_size": VOCAB, "max_position_embeddings": CONTEXT, "num_hidden_layers": 2, "eos_token_id": None}
    settings = copy.deepcopy({**sizes, **common, **settings, **changes})
    if model_type == "gemma3":
        settings = {"text_config": settings, "vision_config": _VISION, "mm_tokens_per_image": 4}
    if model_type == "gemma4":
        settings = {"text_config": settings}
    config = transformers.AutoConfig.for_model(model_type, **settings)
    with torch.device("cpu"), torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        for name, parameter in model.named_parameters():
            parameter.normal_(1.0 if "norm" in name or name.endswith("scale") else 0.0, 0.15)
        for name, buffer in model.named_buffers():
            if name.endswith(("layer_scalar", "correction_bias")):
                buffer.normal_(1.0, 0.15)
    return model


def with_vision(qwen3_5, **changes):
    """A model of that one's text configuration, as the makers' checkpoints have it."""
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 96}
    text = qwen3_5.config
    config = transformers.AutoConfig.for_model(
        text.model_type.removesuffix("_text"), text_config=text.to_dict() | {"initializer_range": 0.15},
        vision_config=vision | {"patch_size": 2}, **changes,
    )  # fmt: skip
    with torch.device("cpu"):
        return transformers.AutoModelForImageTextToText.from_config(config).eval()


def sentencepiece_tokenizer(**options):
    """A Llama tokenizer with byte fallback and five pieces, 264 tokens in all. It starts each text with `<s>`."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁b"]
    vocab, merges = {piece: index for index, piece in enumerate(pieces)}, [("▁", "a"), ("▁", "b")]
    tokenizer = transformers.LlamaTokenizer(vocab=vocab, merges=merges, add_bos_token=True, **options)
    tokenizer.chat_template = "{{ bos_token }}{{ messages[0].content }}"
    return tokenizer


def forced_model(chain, **changes):
    """A model that follows each token of `chain` with the next one."""
    model = tiny_model(**{"vocab_size": 264, **changes})
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
        model.lm_head.weight.zero_()
        for before, token in pairwise(chain):
            model.lm_head.weight[token] += model.model.embed_tokens.weight[before]
    return model


def factors_of(lm_head):
    """Factors that lose nothing: the head itself, with no projection."""
    return Factors(down=None, up=lm_head.clone(), up_scale=None, fingerprint=head_fingerprint(lm_head))


def random_ids(count):
    return torch.randint(0, VOCAB, (count,)).tolist()


def trace(decoder, prompts, *arguments, **options):
    """For each prompt, the result and the logits that chose each token. Drafts are never left out."""
    logits = [[] for _ in prompts]

    def keep(index, _, row):
        logits[index].append(row.clone())

    results = decoder.generate(prompts, *arguments, on_token=keep, adapt=False, **options)
    return [(result, torch.stack(rows)) for result, rows in zip(results, logits, strict=True)]
