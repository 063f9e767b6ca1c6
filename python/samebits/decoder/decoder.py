"""`Decoder`: the public face of the model, and the checks on what users pass it."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor

from samebits._attention import plan_attention
from samebits._device import DeviceLike, require_supported, resolve_device
from samebits._library import dtype_name
from samebits._linear import LinearMode, check_linear_mode
from samebits.decoder.checkpoint import ModelName, load_tokenizer, load_transformers_model
from samebits.decoder.config import ModelConfig, read_end_tokens
from samebits.decoder.generate import PREFILL_ROWS, Generation, OnToken, Request, StopReason, decode
from samebits.decoder.model import Transformer
from samebits.decoder.passes import PassRunner, Segment
from samebits.decoder.weights import Weights

DTYPES = {dtype_name(dtype): dtype for dtype in (torch.float16, torch.bfloat16, torch.float32)}

_MAX_BATCH = 64  # more prompts take turns, which bounds the cache and changes no bits
_CAPACITY_STEP = 64  # so that calls of similar lengths reuse one cache and its graphs

Prompt = str | Sequence[int] | Tensor


class Decoder:
    """Greedy decoding of Llama, Mistral, Qwen2 and Qwen3 models. Make one with `from_pretrained`."""

    def __init__(self, model: Transformer, tokenizer: Any | None = None, eos_token_ids: Iterable[int] = ()) -> None:
        self.config = model.config
        self.device, self.dtype = model.weights.embedding.device, model.weights.embedding.dtype
        self.tokenizer = tokenizer
        self.eos_token_ids = tuple(eos_token_ids)
        self._model = model
        self._idle_runners: list[PassRunner] = []

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: ModelName,
        device: DeviceLike = None,
        dtype: torch.dtype | str | None = None,
        *,
        linear_mode: LinearMode = "fixed",
    ) -> "Decoder":
        """Loads a model and its tokenizer. Needs the `hf` extra.

        Args:
            device: `None` is the GPU if there is one and this build has CUDA, and otherwise the CPU.
            dtype: `None` is the checkpoint's.
            linear_mode: see `samebits.linear`. `"gemm"` and `"batched_gemv"` give up the promise.
        """
        device = resolve_device(device)
        require_supported(device)
        check_linear_mode("linear_mode", linear_mode)
        dtype = None if dtype is None else _checked_dtype(dtype)
        model = load_transformers_model(name_or_folder, dtype, ModelConfig.from_transformers)
        tokenizer = load_tokenizer(name_or_folder)
        return cls.from_transformers(model, device, dtype, tokenizer=tokenizer, linear_mode=linear_mode)

    @classmethod
    def from_transformers(
        cls,
        hf_model: Any,
        device: DeviceLike = None,
        dtype: torch.dtype | str | None = None,
        *,
        tokenizer: Any | None = None,
        linear_mode: LinearMode = "fixed",
    ) -> "Decoder":
        """Takes a loaded transformers model, which is left as it is. `None` keeps its device and its dtype."""
        check_linear_mode("linear_mode", linear_mode)
        config = ModelConfig.from_transformers(hf_model.config)
        if not hasattr(hf_model, "lm_head"):
            raise ValueError(f"the architecture {type(hf_model).__name__} is not supported: it has no lm_head")
        device = resolve_device(hf_model.device if device is None else device)
        dtype = _checked_dtype(hf_model.dtype if dtype is None else dtype)
        plan = plan_attention(1, 1, config.q_heads, config.kv_heads, config.head_dim, 0, dtype=dtype, device=device)
        if not plan.supported:
            raise ValueError(f"this model's attention is not supported: {plan.reason}")
        weights = Weights.from_transformers(hf_model, device, dtype)
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # from here on the weights are constant, as `linear` will be told
        return cls(Transformer(config, weights, linear_mode), tokenizer, read_end_tokens(hf_model))

    def generate(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int = 128,
        draft: Literal["ngram"] | None = None,
        draft_tokens: int = 4,
        *,
        eos_token_ids: Iterable[int] | int | None = None,
        on_token: OnToken | None = None,
    ) -> list[Generation]:
        """Continues each prompt greedily. Neither the other prompts nor the drafts change a prompt's result.

        Args:
            prompts: strings, which are tokenized as they are, or lists of token ids.
            draft: `"ngram"` guesses up to `draft_tokens` ahead from the text so far, and verifies them in one pass.
            eos_token_ids: `None` is the model's own; an empty list never stops early.
            on_token: called as `on_token(prompt_index, token, logits)` for each new token as it comes. `logits [vocab]`
                is valid only during the call.
        """
        if isinstance(prompts, str):
            raise TypeError("prompts needs to be a list of prompts, got one string")
        if draft not in (None, "ngram"):
            raise ValueError(f"draft needs to be None or 'ngram', got {draft!r}")
        _require_count("max_new_tokens", max_new_tokens, 0)
        _require_count("draft_tokens", draft_tokens, 0)
        draft_tokens = min(draft_tokens, max_new_tokens) if draft else 0
        ends = self.eos_token_ids if eos_token_ids is None else eos_token_ids
        end_tokens = frozenset(map(operator.index, [ends] if isinstance(ends, int) else ends))

        encoded = [self._encode(f"prompt {index}", prompt) for index, prompt in enumerate(prompts)]
        # The last new token is never fed back, so it needs no position.
        budgets = [min(max_new_tokens, self.config.context + 1 - len(ids)) for ids in encoded]
        requests = [Request(i, ids, budgets[i], end_tokens, draft_tokens) for i, ids in enumerate(encoded)]
        if requests:
            batch = min(len(requests), _MAX_BATCH)
            capacity = max(len(ids) + budget for ids, budget in zip(encoded, budgets, strict=True))
            with self._runner(batch, capacity, batch * (1 + draft_tokens)) as runner:
                for first in range(0, len(requests), batch):
                    decode(runner, requests[first : first + batch], on_token)
        return [self._result(request, max_new_tokens) for request in requests]

    def logits(self, token_ids: Prompt, rows_per_pass: int | None = None) -> Tensor:
        """The logits after each token, `[len, vocab]`. Every `rows_per_pass` gives the same bits."""
        ids = self._encode("token_ids", token_ids)
        if rows_per_pass is not None:
            _require_count("rows_per_pass", rows_per_pass, 1)
        step = min(rows_per_pass or PREFILL_ROWS, len(ids))
        logits = torch.empty((len(ids), self.config.vocab_size), dtype=self.dtype, device=self.device)
        with self._runner(1, len(ids), step) as runner:
            for start in range(0, len(ids), step):
                chunk = ids[start : start + step]
                logits[start : start + step] = runner.run([Segment(start, chunk, len(chunk))]).logits
        return logits

    @contextmanager
    def _runner(self, batch: int, capacity: int, logit_rows: int) -> Iterator[PassRunner]:
        """The last call's runner if it is large enough. It is taken while in use, so concurrent calls get their own."""
        try:
            runner: PassRunner | None = self._idle_runners.pop()
        except IndexError:
            runner = None
        with torch.inference_mode():
            if (
                runner is None
                or runner.batch != batch
                or runner.capacity < capacity
                or runner.max_logit_rows < logit_rows
            ):
                runner = None  # frees the old cache before the new one is made
                runner = PassRunner(self._model, batch, -(-capacity // _CAPACITY_STEP) * _CAPACITY_STEP, logit_rows)
            yield runner
        self._idle_runners[:] = [runner]

    def _encode(self, name: str, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            if self.tokenizer is None:
                raise ValueError(f"{name} is text, but this model has no tokenizer: pass token ids")
            prompt = self.tokenizer.encode(prompt, verbose=False) if prompt else []
        try:
            ids = [operator.index(token) for token in (prompt.tolist() if isinstance(prompt, Tensor) else prompt)]
        except TypeError:
            raise TypeError(f"{name} needs to be a string or a flat list of token ids") from None
        if not ids:
            raise ValueError(f"{name} is empty")
        if len(ids) > self.config.context:
            raise ValueError(f"{name} has {len(ids)} tokens, past the model's context of {self.config.context}")
        for token in ids:
            if not 0 <= token < self.config.vocab_size:
                raise ValueError(f"{name} holds the id {token}, outside the vocabulary of {self.config.vocab_size}")
        return ids

    def _result(self, request: Request, max_new_tokens: int) -> Generation:
        tokens = request.new_tokens
        text = None if self.tokenizer is None else self.tokenizer.decode(tokens, skip_special_tokens=True)
        reason: StopReason = "end" if request.ended else "length" if len(tokens) == max_new_tokens else "context"
        return Generation(tokens, text, request.passes, reason)


def _checked_dtype(dtype: torch.dtype | str) -> torch.dtype:
    name = dtype if isinstance(dtype, str) else dtype_name(dtype)
    if name not in DTYPES:
        raise ValueError(f"dtype needs to be one of {', '.join(DTYPES)}, got {name}")
    return DTYPES[name]


def _require_count(name: str, value: int, least: int) -> None:
    if not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} needs to be an integer of {least} or more, got {value!r}")
