"""`Decoder`: the public face of the model."""

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from samebits.decoder.arguments import (
    Prompt,
    checked_prompt,
    checked_prompts,
    checked_sampling,
    checked_seeds,
    require_count,
)
from samebits.decoder.drafters import Drafter, DraftModel, Shortlist
from samebits.decoder.generate import DraftSource, Generation, OnToken, Request, StopReason, decode
from samebits.decoder.padding import EdgeTokens, edge_tokens, require_unpadded
from samebits.decoder.passes import PREFILL_ROWS, Segment
from samebits.decoder.text import continuation
from samebits.decoder.workspaces import Workspaces
from samebits.models.checkpoint import ModelName, load_tokenizer, load_transformers_model
from samebits.models.config import ModelConfig
from samebits.models.generation import checked_end_tokens, read_end_tokens, warn_of_replaced_settings
from samebits.models.modules import bare_model, require_configured_frequencies, require_plain_modules
from samebits.models.sources import OwnedModel, SharedModel, stray_tensor
from samebits.models.transformer import Transformer
from samebits.ops.attention import plan_attention
from samebits.ops.device import DeviceLike, require_supported, resolve_device
from samebits.ops.library import dtype_name
from samebits.ops.linear import LinearMode, check_linear_mode
from samebits.ops.quantized_weight import WEIGHT_FORMATS, WeightFormat

if TYPE_CHECKING:
    from samebits.factors import CandidateHead

DTYPES = {dtype_name(dtype): dtype for dtype in (torch.float16, torch.bfloat16, torch.float32)}

_MAX_BATCH = 64  # more prompts take turns, which bounds the cache and changes no bits


class Decoder:
    """Decodes with Llama, Mistral, Qwen2 and Qwen3 models. Make one with `from_pretrained`."""

    def __init__(
        self, source: OwnedModel | SharedModel, tokenizer: Any | None, eos_token_ids: Iterable[int], edges: EdgeTokens
    ) -> None:
        self.tokenizer = tokenizer
        self.eos_token_ids = tuple(eos_token_ids)
        self._source = source
        self._edges = edges
        self._workspaces = Workspaces()
        self._agreeing_tokenizer: Any | None = None  # the last draft model's: comparing vocabularies is slow

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: ModelName,
        device: DeviceLike = None,
        dtype: torch.dtype | str | None = None,
        *,
        quantize: WeightFormat | None = None,
        linear_mode: LinearMode = "fixed",
    ) -> "Decoder":
        """Loads a model and its tokenizer into memory of its own. Needs the `hf` extra.

        Args:
            device: `None` is the GPU if there is one and this build has CUDA, and otherwise the CPU.
            dtype: `None` is the checkpoint's, or bfloat16 for a float32 checkpoint that is to be quantised.
            quantize: `"int4"` or `"float8"` puts each of the layers' matrices through `samebits.quantize`, with its
                defaults. The embedding and the LM head keep 16 bits.
            linear_mode: see `samebits.linear`. `"gemm"` and `"batched_gemv"` give up the promise.
        """
        if not isinstance(name_or_folder, str | os.PathLike):
            raise TypeError(
                f"name_or_folder needs to be a string or a path, got {type(name_or_folder).__name__}. For a loaded "
                "model, use Decoder.from_transformers"
            )
        device = resolve_device(device)
        require_supported(device)
        check_linear_mode("linear_mode", linear_mode)
        dtype = None if dtype is None else _checked_dtype(dtype)
        if quantize is not None:
            _check_quantize(quantize, dtype, linear_mode)
        model = load_transformers_model(name_or_folder, dtype, ModelConfig.from_transformers)
        if quantize is not None and model.dtype == torch.float32:
            dtype = torch.bfloat16
        tokenizer = load_tokenizer(name_or_folder)
        config, dtype = _checked_model(model, device, dtype)
        ends, state = read_end_tokens(model, tokenizer), model.state_dict()
        warn_of_replaced_settings(model.generation_config)
        model.to_empty(device="meta")  # so that each tensor is freed as soon as it is copied
        edges = edge_tokens(model.config, model.generation_config)
        return cls(OwnedModel(config, state, device, dtype, linear_mode, quantize), tokenizer, ends, edges)

    @classmethod
    def from_transformers(
        cls,
        hf_model: Any,
        device: DeviceLike = None,
        dtype: torch.dtype | str | None = None,
        *,
        tokenizer: Any | None = None,
        linear_mode: LinearMode = "fixed",
        copy: bool = False,
    ) -> "Decoder":
        """Takes a loaded transformers model, which is left as it is. `None` keeps its device and its dtype.

        If every weight has that device and dtype, all are shared, and each call sees the model as it is then.
        Otherwise all are copied, and later changes to the model do not show. `shares_weights` tells which.

        Args:
            copy: copies them in any case. That lets the decoder join matrices, which makes a step faster.
        """
        check_linear_mode("linear_mode", linear_mode)
        hf_model = bare_model(hf_model)
        device = resolve_device(hf_model.device if device is None else device)
        config, dtype = _checked_model(hf_model, device, dtype)
        ends, state = read_end_tokens(hf_model, tokenizer), hf_model.state_dict()
        warn_of_replaced_settings(hf_model.generation_config)
        edges = edge_tokens(hf_model.config, hf_model.generation_config)
        if not copy and stray_tensor(state, device, dtype) is None:
            return cls(SharedModel(hf_model, device, dtype, linear_mode), tokenizer, ends, edges)
        require_plain_modules(hf_model, config)
        require_configured_frequencies(hf_model, config)
        return cls(OwnedModel(config, state, device, dtype, linear_mode), tokenizer, ends, edges)

    @property
    def config(self) -> ModelConfig:
        return self._model.config

    @property
    def device(self) -> torch.device:
        return self._source.device

    @property
    def dtype(self) -> torch.dtype:
        return self._source.dtype

    @property
    def shares_weights(self) -> bool:
        """Whether the weights are those of the model that `from_transformers` took, and follow it."""
        return isinstance(self._source, SharedModel)

    @property
    def lm_head(self) -> Tensor:
        """The output matrix `[vocab, hidden]`, from which a `CandidateHead` is made."""
        return self._model.weights.lm_head

    @property
    def _model(self) -> Transformer:
        return self._source.current()

    def generate(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int = 128,
        draft: "Literal['ngram'] | Decoder | Drafter | None" = None,
        draft_tokens: int = 4,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | Sequence[int] | Tensor = 0,
        eos_token_ids: Iterable[int] | int | None = None,
        *,
        draft_head: "CandidateHead | None" = None,
        on_token: OnToken | None = None,
    ) -> list[Generation]:
        """Continues each prompt. Neither the other prompts nor the drafts change a prompt's result.

        Args:
            prompts: strings, which get no chat template, or lists of token ids. A padded tensor is refused.
            draft: guesses up to `draft_tokens` ahead, which one pass verifies. `"ngram"` looks them up in the text so
                far; a smaller `Decoder` whose ids mean the same samples them; or pass a `Drafter` of your own.
            temperature, top_k, top_p: as in `samebits.sample`. Temperature 0 is greedy.
            seed: one for every prompt, or a list with one each. It is mixed with the prompt's tokens, so different
                prompts draw independently, and equal prompts with equal seeds give equal text.
            eos_token_ids: `None` is the model's own; an empty list never stops early.
            draft_head: a `CandidateHead` on `draft.lm_head`, which the draft model uses in place of its full head.
            on_token: called as `on_token(prompt_index, token, logits)` for each new token as it comes. `logits [vocab]`
                is valid only during the call.
        """
        source = self._draft_source(draft, draft_head)
        require_count("max_new_tokens", max_new_tokens, 0)
        require_count("draft_tokens", draft_tokens, 0)
        draft_tokens = 0 if source is None else min(draft_tokens, max_new_tokens - 1)
        sampling = checked_sampling(temperature, top_k, top_p)
        ends = self.eos_token_ids if eos_token_ids is None else eos_token_ids
        end_tokens = frozenset(checked_end_tokens("eos_token_ids", ends))

        with self._source.in_use() as model:
            encoded = checked_prompts(prompts, self.tokenizer, model.config)
            if getattr(prompts, "ndim", None) == 2:
                require_unpadded(encoded, self.tokenizer, self._edges, self.eos_token_ids)
            # The last new token is never fed back, so it needs no position.
            requests = [
                Request(index, ids, min(max_new_tokens, model.config.context + 1 - len(ids)), own_seed, end_tokens)
                for index, (ids, own_seed) in enumerate(zip(encoded, checked_seeds(seed, len(encoded)), strict=True))
            ]
            if requests and max_new_tokens:
                batch, source = min(len(requests), _MAX_BATCH), source if draft_tokens else None
                capacity = max(len(request.prompt) + request.budget for request in requests)
                with self._workspaces.take(model, batch, capacity, batch * (1 + draft_tokens)) as rounds:
                    rounds.state.configure(sampling, end_tokens)
                    for first in range(0, len(requests), batch):
                        decode(rounds, requests[first : first + batch], source, draft_tokens, on_token)
        return [self._result(request, max_new_tokens) for request in requests]

    def logits(self, token_ids: Prompt, rows_per_pass: int | None = None) -> Tensor:
        """The logits after each token, `[len, vocab]`. Every `rows_per_pass` gives the same bits."""
        if rows_per_pass is not None:
            require_count("rows_per_pass", rows_per_pass, 1)
        with self._source.in_use() as model:
            ids = checked_prompt("token_ids", token_ids, self.tokenizer, model.config)
            step = min(rows_per_pass or PREFILL_ROWS, len(ids))
            logits = torch.empty((len(ids), model.config.vocab_size), dtype=self.dtype, device=self.device)
            with self._workspaces.take(model, 1, len(ids), step) as rounds:
                for start in range(0, len(ids), step):
                    chunk = ids[start : start + step]
                    logits[start : start + step] = rounds.runner.run([Segment(start, chunk, len(chunk))])
        return logits

    def _draft_source(self, draft: object, head: "CandidateHead | None") -> DraftSource:
        if isinstance(draft, Decoder):
            self._check_draft_model(draft)
            model = draft._model
            return DraftModel(model, None if head is None else _shortlist(head, model.weights.lm_head))
        if head is not None:
            raise ValueError("draft_head needs draft to be a Decoder: the target always uses its full head")
        if draft is None or isinstance(draft, Drafter):
            return draft
        if not isinstance(draft, str) or draft != "ngram":
            raise ValueError(f"draft needs to be None, 'ngram', a Decoder or an object with propose(), got {draft!r}")
        return "ngram"

    def _check_draft_model(self, draft: "Decoder") -> None:
        if draft.device != self.device:
            raise ValueError(f"draft needs to be on {self.device} like the target, got {draft.device}")
        if self.tokenizer is None or draft.tokenizer is None or draft.tokenizer is self._agreeing_tokenizer:
            return
        ours = {token: name for name, token in self.tokenizer.get_vocab().items()}
        theirs = {token: name for name, token in draft.tokenizer.get_vocab().items()}
        if differing := [token for token, name in theirs.items() if ours.get(token, name) != name]:
            token = min(differing)
            raise ValueError(
                f"draft needs the target's vocabulary, but its tokenizer gives the ids other meanings: {token} is "
                f"{theirs[token]!r} there and {ours[token]!r} here"
            )
        self._agreeing_tokenizer = draft.tokenizer

    def _result(self, request: Request, max_new_tokens: int) -> Generation:
        tokens = request.tokens
        text = None if self.tokenizer is None else continuation(self.tokenizer, request.prompt, tokens)
        reason: StopReason = "end" if request.ended else "length" if len(tokens) == max_new_tokens else "context"
        return Generation(tokens, text, request.passes, reason, request.logprobs, request.seed)


def _checked_model(
    model: Any, device: torch.device, dtype: torch.dtype | str | None
) -> tuple[ModelConfig, torch.dtype]:
    config = ModelConfig.from_transformers(model.config)
    if not hasattr(model, "lm_head"):
        raise ValueError(f"the architecture {type(model).__name__} is not supported: it has no lm_head")
    dtype = _checked_dtype(model.dtype if dtype is None else dtype)
    plan = plan_attention(1, 1, config.q_heads, config.kv_heads, config.head_dim, 0, dtype=dtype, device=device)
    if not plan.supported:
        raise ValueError(f"this model's attention is not supported: {plan.reason}")
    return config, dtype


def _checked_dtype(dtype: torch.dtype | str) -> torch.dtype:
    name = dtype if isinstance(dtype, str) else dtype_name(dtype)
    if name not in DTYPES:
        raise ValueError(f"dtype needs to be one of {', '.join(DTYPES)}, got {name}")
    return DTYPES[name]


def _check_quantize(quantize: str, dtype: torch.dtype | None, linear_mode: LinearMode) -> None:
    if quantize not in WEIGHT_FORMATS:
        raise ValueError(f"quantize needs to be None, 'int4' or 'float8', got {quantize!r}")
    if dtype == torch.float32:
        raise ValueError("quantize needs dtype float16 or bfloat16, got float32")
    if linear_mode != "fixed":
        raise ValueError(f"quantize needs linear_mode='fixed', got {linear_mode!r}")


def _shortlist(head: "CandidateHead", lm_head: Tensor) -> Shortlist:
    if not hasattr(head, "num_candidates"):
        raise TypeError(f"draft_head needs to be a CandidateHead, got {type(head).__name__}")
    needed, got = (f"{list(m.shape)}, {dtype_name(m.dtype)}, {m.device}" for m in (lm_head, head.lm_head))
    if needed != got:
        raise ValueError(f"draft_head needs to be made from draft.lm_head ({needed}), got one for another ({got})")
    return Shortlist(head.down, head.up, head.lm_head, head.up_scale, head.num_candidates)
