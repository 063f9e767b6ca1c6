"""What the plugin sets in vLLM's configuration, and what it refuses there."""

import os
from importlib.metadata import version
from math import prod
from typing import TYPE_CHECKING

import torch

from samebits.models.architectures import read_architecture
from samebits.models.architectures.qwen3_5 import QWEN3_5
from samebits.models.config import ModelConfig
from samebits.models.delta import state_shapes
from samebits.models.sharding import share_of_heads
from samebits.ops.packing import count_of

if TYPE_CHECKING:
    from vllm.config import VllmConfig

TESTED_VERSIONS = ("0.36.0",)
LOAD_FORMAT = "samebits"  # which the worker puts in place of the user's
EAGLES = ("eagle", "eagle3")
LOOK_UPS = ("ngram", "ngram_gpu", "suffix")
DRAFTERS = (*LOOK_UPS, "draft_model", *EAGLES)
_PAGE_STEP = 64  # attention's tile of keys

# Each option, and the values that keep the promise. Most others would run code that is not ours on a token's way.
_SUPPORTED: dict[str, dict[str, tuple[object, ...]]] = {
    "": {
        "lora_config": (None,), "kv_transfer_config": (None,), "watermark_config": (None,),
        "weight_transfer_config": (None,), "model_share_config": (None,),
    },
    "model_config": {
        "runner_type": ("generate",), "quantization": (None,), "model_impl": ("auto", "vllm"),
        "logprobs_mode": ("raw_logprobs",), "logits_processors": (None, []), "hf_overrides": ({}, None),
        "hf_config_path": (None,), "model_weights": ("", None), "disable_sliding_window": (False,),
        "enable_prompt_embeds": (False,), "enable_sleep_mode": (False,), "enable_trace_replay": (False,),
        "return_sampling_mask": (False,),
    },
    "cache_config": {"cache_dtype": ("auto",), "kv_sharing_fast_prefill": (False,), "use_replayssm": (False,)},
    "attention_config": {"backend": (None,)},
    "load_config": {"load_format": ("auto", "hf", "safetensors", "dummy", LOAD_FORMAT)},
    "offload_config.uva": {"cpu_offload_gb": (0,)},
    "parallel_config": {
        "pipeline_parallel_size": (1,), "prefill_context_parallel_size": (1,), "decode_context_parallel_size": (1,),
        "enable_dbo": (False,), "enable_batch_sharded_sampling": (False, None),
    },
    "speculative_config": {
        "method": DRAFTERS, "rejection_sample_method": ("standard",), "enable_adaptive_verification": (False,),
    },
}  # fmt: skip


def refusal(what: str) -> ValueError:
    return ValueError(f"samebits' vLLM plugin: {what}. To serve without samebits' promise, unset SAMEBITS_VLLM")


def require_tested_version() -> None:
    if (found := version("vllm")).partition("+")[0] not in TESTED_VERSIONS and os.environ.get(
        "SAMEBITS_VLLM_UNTESTED"
    ) != "1":
        tested = ", ".join(TESTED_VERSIONS)
        raise refusal(f"vLLM {found} is untested. Install {tested}, or set SAMEBITS_VLLM_UNTESTED=1 to try it")


def set_defaults(config: "VllmConfig") -> None:
    """torch.compile has nothing to fuse here. Without it, a batch is either one whole CUDA graph or none."""
    from vllm.config import CompilationMode, CUDAGraphMode

    compilation = config.compilation_config
    compilation.mode = CompilationMode.NONE
    if compilation.cudagraph_mode not in (CUDAGraphMode.NONE, CUDAGraphMode.FULL):
        compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY


def stand_in_for_hybrids() -> None:
    """vLLM's own classes would have its runner keep books on images and on states. Our states go by position."""
    from vllm.model_executor.models import ModelRegistry

    from samebits.integrations.vllm._model import Model

    for architecture in QWEN3_5:
        ModelRegistry.register_model(architecture.model_class, Model)


def state_parts(config: "VllmConfig", ours: ModelConfig) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """What one page holds of a gated delta layer."""
    history, *floats = state_shapes(ours, config.num_speculative_tokens)
    return [*((shape, torch.float32) for shape in floats), (history, config.model_config.dtype), ((1,), torch.int32)]


def _fit_cache_to_states(config: "VllmConfig", ours: ModelConfig) -> None:
    """vLLM's pages have one size, so those of keys grow until they would hold a state. `ours` is one rank's."""
    model, cache = config.model_config, config.cache_config
    token_bytes = 2 * ours.kv_heads * ours.head_dim * model.dtype.itemsize
    state_bytes = sum(prod(shape) * dtype.itemsize for shape, dtype in state_parts(config, ours))
    cache.block_size = max(cache.block_size, count_of(state_bytes, _PAGE_STEP * token_bytes) * _PAGE_STEP)
    cache.user_specified_block_size = True  # or vLLM would choose again
    cache.mamba_page_size_padded = cache.block_size * token_bytes
    cache.enable_prefix_caching = False  # a state has no part that stands for a prefix
    for setting in ("mrope_section", "mrope_interleaved"):  # text has one position, where images have three
        model.hf_text_config.rope_parameters.pop(setting, None)


def check_and_name_worker(config: "VllmConfig", worker: str) -> None:
    """vLLM checks every copy of its configuration, those for a draft model too, which may be anything."""
    model, parallel = config.model_config, config.parallel_config
    if parallel.worker_cls not in ("auto", worker):
        raise refusal(f"worker_cls={parallel.worker_cls} is not supported")
    parallel.worker_cls = worker
    if model is None or model.runner_type == "draft":
        return
    for path, options in _SUPPORTED.items():
        holder: object = config
        for part in filter(None, path.split(".")):
            holder = getattr(holder, part)
        for name, supported in options.items() if holder is not None else ():
            if (value := getattr(holder, name)) not in supported:
                raise refusal(f"{name} is not supported" if not path else f"{name}={value} is not supported")
    if model.supports_multimodal_inputs:
        raise refusal("images are not supported: pass --language-model-only")
    try:
        ours = share_of_heads(read_architecture(model.hf_config)[1], parallel.tensor_parallel_size)
    except ValueError as error:
        raise refusal(str(error)) from None
    if ours.delta is not None:
        if (drafting := config.speculative_config) and drafting.method not in LOOK_UPS:
            raise refusal(f"method={drafting.method} is not supported for a model with gated delta layers")
        _fit_cache_to_states(config, ours)
    if model.max_model_len > ours.context:
        raise refusal(
            f"max_model_len={model.max_model_len} is past the {ours.context} positions that this model has here"
        )
