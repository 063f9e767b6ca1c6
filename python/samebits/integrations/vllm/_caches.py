"""What each layer asks of vLLM's paged cache: pages of keys and values, or one page for a sequence's state."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig, MambaSpec

from samebits.integrations.vllm._options import refusal, state_parts
from samebits.models.blocks import LayerCache
from samebits.models.config import RECURRENT
from samebits.models.transformer import Transformer


class _Builder(AttentionMetadataBuilder):
    """Our kernels read lengths and pages on the device, from the runner's own buffers. So nothing needs building."""

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        config = vllm_config.model_config.hf_text_config
        with_keys = config.num_hidden_layers - list(getattr(config, "layer_types", None) or ()).count(RECURRENT)
        if not isinstance(kv_cache_spec, MambaSpec) and len(layer_names) != with_keys:
            raise refusal("a draft model whose layers split the target's cache into groups is not supported")

    @classmethod
    def get_cudagraph_support(cls, vllm_config: VllmConfig, kv_cache_spec: Any) -> AttentionCGSupport:
        return AttentionCGSupport.ALWAYS

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> CommonAttentionMetadata:
        return common_attn_metadata


class _Backend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "SAMEBITS"

    @staticmethod
    def get_impl_cls() -> NoReturn:
        raise NotImplementedError("the model's own blocks attend")

    @staticmethod
    def get_builder_cls() -> type[_Builder]:
        return _Builder

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


class KeyCache(torch.nn.Module, AttentionLayerBase):
    """Asks vLLM for one layer's cache. As in a `Decoder`, a layer with a window keeps all its keys."""

    kv_cache: Tensor

    def __init__(self, model: Transformer) -> None:
        super().__init__()
        self._config, self._dtype = model.config, model.embedding.dtype

    def get_attn_backend(self) -> type[_Backend]:
        return _Backend

    def get_kv_cache_config(self, vllm_config: VllmConfig) -> KVCacheLayerConfig:
        spec = AttentionSpec(
            block_size=vllm_config.cache_config.block_size, num_kv_heads=self._config.kv_heads,
            head_size=self._config.head_dim, dtype=self._dtype,
        )  # fmt: skip
        return FullAttentionManager.layer_config(spec)

    def tensors(self) -> LayerCache:
        """vLLM's `[pages, heads, page size, 2 * D]`, in its two halves."""
        return torch.unflatten(self.kv_cache, -1, (2, -1)).unbind(3)


class _StateBackend(_Backend):
    @classmethod
    def is_ssm(cls) -> bool:
        return True


class StateCache(torch.nn.Module, AttentionLayerBase):
    """A sequence's page holds its state, and last how many tokens that has taken."""

    kv_cache: tuple[Tensor, ...]

    def __init__(self, transformer: Transformer, vllm_config: VllmConfig) -> None:
        super().__init__()
        self._shapes, self._dtypes = zip(*state_parts(vllm_config, transformer.config), strict=True)

    def get_attn_backend(self) -> type[_Backend]:
        return _StateBackend

    def get_kv_cache_config(self, vllm_config: VllmConfig) -> KVCacheLayerConfig:
        cache = vllm_config.cache_config
        spec = MambaSpec(
            shapes=self._shapes, dtypes=self._dtypes, block_size=vllm_config.model_config.max_model_len,
            page_size_padded=cache.mamba_page_size_padded, tp_replicated=True,
        )  # fmt: skip
        return MambaManager.layer_config(spec)

    def bind_kv_cache(self, kv_cache: Tensor) -> None:
        self.kv_cache = MambaSpec(block_size=1, shapes=self._shapes, dtypes=self._dtypes).split_states(kv_cache)

    def tensors(self) -> LayerCache:
        *floats, history, _ = self.kv_cache
        return [history, *floats]
