"""`Decoder`: the public face of the model, and the checks on what users pass it."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from samebits.decoder.arguments import checked_sampling, checked_seeds, require_count
from samebits.decoder.drafters import Drafter, DraftModel, Shortlist
from samebits.decoder.generate import DraftSource, Generation, OnToken, Request, StopReason, decode
from samebits.decoder.passes import PREFILL_ROWS, PassRunner, Segment
from samebits.decoder.rounds import Rounds
from samebits.models.checkpoint import ModelName, load_tokenizer, load_transformers_model
from samebits.models.config import ModelConfig, read_end_tokens
from samebits.models.transformer import Transformer
from samebits.models.weights import Weights
from samebits.ops.attention import plan_attention
from samebits.ops.device import DeviceLike, require_supported, resolve_device
from samebits.ops.library import dtype_name
from samebits.ops.linear import LinearMode, check_linear_mode

if TYPE_CHECKING:
    from samebits.factors import CandidateHead

DTYPES = {dtype_name(dtype): dtype for dtype in (torch.float16, torch.bfloat16, torch.float32)}

_MAX_BATCH = 64  # more prompts take turns, which bounds the cache and changes no bits
_CAPACITY_STEP = 64  # so that calls of similar lengths reuse one cache and its graphs

Prompt = str | Sequence[int] | Tensor


class Decoder:
    """Decodes with Llama, Mistral, Qwen2 and Qwen3 models. Make one with `from_pretrained`."""

    def __init__(self, model: Transformer, tokenizer: Any | None = None, eos_token_ids: Iterable[int] = ()) -> None:
        self.config = model.config
        self.device, self.dtype = model.weights.embedding.device, model.weights.embedding.dtype
        self.tokenizer = tokenizer
        self.eos_token_ids = tuple(eos_token_ids)
        self._model = model
        self._idle_rounds: list[Rounds] = []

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

    @property
    def lm_head(self) -> Tensor:
        """The output matrix `[vocab, hidden]`, from which a `CandidateHead` is made."""
        return self._model.weights.head.weight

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
            prompts: strings, which are tokenized as they are, or lists of token ids.
            draft: guesses up to `draft_tokens` ahead, which one pass verifies. `"ngram"` looks them up in the text so
                far; a smaller `Decoder` with the same vocabulary samples them; or pass a `Drafter` of your own.
            temperature, top_k, top_p: as in `samebits.sample`. Temperature 0 is greedy.
            seed: one for every prompt, or a list with one each. Equal prompts with equal seeds give equal text.
            eos_token_ids: `None` is the model's own; an empty list never stops early.
            draft_head: a `CandidateHead` on `draft.lm_head`, which the draft model uses in place of its full head.
            on_token: called as `on_token(prompt_index, token, logits)` for each new token as it comes. `logits [vocab]`
                is valid only during the call.
        """
        if isinstance(prompts, str):
            raise TypeError("prompts needs to be a list of prompts, got one string")
        source = self._draft_source(draft, draft_head)
        require_count("max_new_tokens", max_new_tokens, 0)
        require_count("draft_tokens", draft_tokens, 0)
        draft_tokens = 0 if source is None else min(draft_tokens, max_new_tokens - 1)
        sampling = checked_sampling(temperature, top_k, top_p)
        ends = self.eos_token_ids if eos_token_ids is None else eos_token_ids
        end_tokens = frozenset(map(operator.index, [ends] if isinstance(ends, int) else ends))

        encoded = [self._encode(f"prompt {index}", prompt) for index, prompt in enumerate(prompts)]
        # The last new token is never fed back, so it needs no position.
        requests = [
            Request(index, ids, min(max_new_tokens, self.config.context + 1 - len(ids)), own_seed, end_tokens)
            for index, (ids, own_seed) in enumerate(zip(encoded, checked_seeds(seed, len(encoded)), strict=True))
        ]
        if requests and max_new_tokens:
            batch = min(len(requests), _MAX_BATCH)
            capacity = max(len(request.prompt) + request.budget for request in requests)
            with self._rounds(batch, capacity, batch * (1 + draft_tokens)) as rounds:
                rounds.state.configure(sampling, end_tokens)
                for first in range(0, len(requests), batch):
                    decode(
                        rounds,
                        requests[first : first + batch],
                        source if draft_tokens else None,
                        draft_tokens,
                        on_token,
                    )
        return [self._result(request, max_new_tokens) for request in requests]

    def logits(self, token_ids: Prompt, rows_per_pass: int | None = None) -> Tensor:
        """The logits after each token, `[len, vocab]`. Every `rows_per_pass` gives the same bits."""
        ids = self._encode("token_ids", token_ids)
        if rows_per_pass is not None:
            require_count("rows_per_pass", rows_per_pass, 1)
        step = min(rows_per_pass or PREFILL_ROWS, len(ids))
        logits = torch.empty((len(ids), self.config.vocab_size), dtype=self.dtype, device=self.device)
        with self._rounds(1, len(ids), step) as rounds:
            for start in range(0, len(ids), step):
                chunk = ids[start : start + step]
                logits[start : start + step] = rounds.runner.run([Segment(start, chunk, len(chunk))])
        return logits

    @contextmanager
    def _rounds(self, batch: int, capacity: int, logit_rows: int) -> Iterator[Rounds]:
        """The last call's cache and graphs, grown if need be. They are taken while in use, so calls may overlap."""
        try:
            rounds: Rounds | None = self._idle_rounds.pop()
        except IndexError:
            rounds = None
        size = (batch, -(-capacity // _CAPACITY_STEP) * _CAPACITY_STEP, logit_rows)
        if rounds is not None:
            held = (rounds.runner.batch, rounds.runner.capacity, rounds.runner.max_logit_rows)
            if held[0] == batch:
                size = (batch, max(size[1], held[1]), max(size[2], held[2]))
            if size != held:
                rounds = None  # frees the old cache before the new one is made
        with torch.inference_mode():
            rounds = rounds or Rounds(PassRunner(self._model, *size))
            yield rounds
        self._idle_rounds[:] = [rounds]

    def _draft_source(self, draft: object, head: "CandidateHead | None") -> DraftSource:
        if isinstance(draft, Decoder):
            self._check_draft_model(draft)
            return DraftModel(draft._model, None if head is None else _shortlist(head, draft.lm_head))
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
        ours, theirs = self.config.vocab_size, draft.config.vocab_size
        if ours != theirs:
            raise ValueError(f"draft needs the target's vocabulary of {ours} tokens, got one of {theirs}")
        if self.tokenizer is not None and draft.tokenizer is not None and self._vocabulary != draft._vocabulary:
            raise ValueError("draft needs the target's vocabulary, but its tokenizer gives the ids other meanings")

    @cached_property
    def _vocabulary(self) -> int:
        """A hash of the tokenizer's tokens and ids."""
        return hash(frozenset(self.tokenizer.get_vocab().items() if self.tokenizer is not None else ()))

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
        tokens = request.tokens
        text = None if self.tokenizer is None else self.tokenizer.decode(tokens, skip_special_tokens=True)
        reason: StopReason = "end" if request.ended else "length" if len(tokens) == max_new_tokens else "context"
        return Generation(tokens, text, request.passes, reason, request.logprobs)


def _checked_dtype(dtype: torch.dtype | str) -> torch.dtype:
    name = dtype if isinstance(dtype, str) else dtype_name(dtype)
    if name not in DTYPES:
        raise ValueError(f"dtype needs to be one of {', '.join(DTYPES)}, got {name}")
    return DTYPES[name]


def _shortlist(head: "CandidateHead", lm_head: Tensor) -> Shortlist:
    if not hasattr(head, "num_candidates"):
        raise TypeError(f"draft_head needs to be a CandidateHead, got {type(head).__name__}")
    needed, got = (f"{list(m.shape)}, {dtype_name(m.dtype)}, {m.device}" for m in (lm_head, head.lm_head))
    if needed != got:
        raise ValueError(f"draft_head needs to be made from draft.lm_head ({needed}), got one for another ({got})")
    return Shortlist(head.down, head.up, head.lm_head, head.up_scale, head.num_candidates)
