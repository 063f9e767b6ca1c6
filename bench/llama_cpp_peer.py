"""A transformers Llama model in llama.cpp, with the same bfloat16 matrices."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import torch
from torch import Tensor
from transformers import LlamaForCausalLM


def named_tensors(model: LlamaForCausalLM) -> Iterator[tuple[str, Tensor]]:
    """By llama.cpp's names. It rotates adjacent rows of a head, where transformers rotates rows half a head apart."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    for name, tensor in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = tensor.unflatten(0, (-1, 2, model.config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        yield names.get_name(name, try_suffixes=[".weight"]), tensor.detach()


def write_gguf(model: LlamaForCausalLM, path: Path) -> None:
    """The file has no tokenizer, so it takes only ids."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        raise ValueError("the model needs to be a Llama with the default rope")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    for name, tensor in named_tensors(model):
        if tensor.dim() == 1:
            writer.add_tensor(name, tensor.float().numpy())
        else:
            writer.add_tensor(name, tensor.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaCpp:
    """One sequence, on as many threads as torch has."""

    def __init__(self, path: Path, capacity: int, flash_attention: bool) -> None:
        threads = torch.get_num_threads()
        self._llama = llama_cpp.Llama(
            str(path), n_ctx=capacity, n_threads=threads, n_threads_batch=threads, flash_attn=flash_attention,
            use_mmap=False, verbose=False,
        )  # fmt: skip

    def last_logits(self, start: int, tokens: Sequence[int]) -> Tensor:
        """Runs `tokens` after the first `start` that it has cached. The next call overwrites the result."""
        self._llama.n_tokens = start
        self._llama.eval(tokens)
        logits = llama_cpp.llama_get_logits_ith(self._llama.ctx, -1)
        return torch.from_numpy(np.ctypeslib.as_array(logits, (self._llama.n_vocab(),)))
