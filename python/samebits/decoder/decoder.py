"""`Decoder`: the public face of the engine."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar

import torch
from torch import Tensor

from samebits.decoder.arguments import Prompt, checked_prompt, checked_prompts, require_count
from samebits.decoder.drafters import (
    Drafter,
    DraftModel,
    DraftSource,
    SelfDraft,
    checked_shortlist,
    require_same_meanings,
)
from samebits.decoder.engine import Engine, Work
from samebits.decoder.loading import (
    check_quantize,
    checked_dtype,
    from_checkpoint,
    shared_or_copied,
    supported_dtype,
)
from samebits.decoder.padding import edge_tokens, require_unpadded
from samebits.decoder.requests import AllLogits, OnToken, Request, Scoring
from samebits.decoder.results import Generation, GenerationError
from samebits.decoder.settings import Settings, for_each_prompt
from samebits.decoder.stops import Pieces
from samebits.decoder.stream import Stream
from samebits.decoder.workspaces import Workspaces
from samebits.models.checkpoint import ModelName
from samebits.models.config import ModelConfig
from samebits.models.generation import read_end_tokens, read_settings
from samebits.models.modules import bare_model
from samebits.models.sources import OwnedModel, SharedModel
from samebits.models.transformer import Transformer
from samebits.ops.device import DeviceLike, require_supported, resolve_device
from samebits.ops.linear import LinearMode, check_linear_mode
from samebits.ops.quantized_weight import WeightFormat

if TYPE_CHECKING:
    from samebits.factors import CandidateHead

_T = TypeVar("_T")
Each: TypeAlias = _T | Sequence[_T | None] | Tensor | None
"""One value for every prompt, or a list with one for each. `None` is the default."""

_GPU_SEQUENCES, _CPU_SEQUENCES = 256, 64  # more would give few more tokens a second


class Decoder:
    """Decodes with the architectures of `samebits.models`. Make one with `from_pretrained`."""

    def __init__(
        self, source: OwnedModel | SharedModel, hf_model: Any, tokenizer: Any | None, use_generation_config: bool,
        cache_tokens: int | None, max_sequences: int | None,
    ) -> None:  # fmt: skip
        self.tokenizer = tokenizer
        self.eos_token_ids = read_end_tokens(hf_model, tokenizer)
        try:
            self._defaults = Settings().changed(read_settings(hf_model.generation_config, use_generation_config))
        except (TypeError, ValueError) as error:
            raise ValueError(f"the model's generation config: {error}") from None
        self._edges = edge_tokens(hf_model.config.get_text_config(), hf_model.generation_config)
        usual = _GPU_SEQUENCES if source.device.type == "cuda" else _CPU_SEQUENCES
        self._engine = Engine(source, Workspaces(cache_tokens), max_sequences or usual)
        self._agreeing_tokenizer: Any | None = None  # the last draft model's: comparing vocabularies is slow

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: ModelName,
        device: DeviceLike = None,
        dtype: torch.dtype | str | None = None,
        *,
        revision: str | None = None,
        adapter: ModelName | None = None,
        quantize: WeightFormat | None = None,
        linear_mode: LinearMode = "fixed",
        use_generation_config: bool = False,
        cache_tokens: int | None = None,
        max_sequences: int | None = None,
    ) -> "Decoder":
        """Loads a model and its tokenizer into memory of its own. Needs the `hf` extra.

        Args:
            device: `None` is the GPU if there is one and this build has CUDA, and otherwise the CPU.
            dtype: `None` is the checkpoint's, or bfloat16 for a float32 checkpoint that is to be quantised.
            revision: a branch, tag or commit of a model on the hub.
            adapter: the folder or hub name of a LoRA adapter that peft saved. It runs unmerged. An adapter's folder
                may also be `name_or_folder` itself, since it names its base model.
            quantize: `"int4"` or `"float8"` puts each of the layers' matrices through `samebits.quantize`, with its
                defaults. The embedding and the LM head keep 16 bits. A quantised checkpoint's matrices stay as they
                are stored, with or without it.
            linear_mode: see `samebits.linear`. `"gemm"` and `"batched_gemv"` give up the promise.
            use_generation_config: takes the defaults of `generate` from the model's `generation_config.json`.
            cache_tokens: the most that the KV cache holds. `None` is what a call can use, as far as memory is free.
            max_sequences: the most that run together. `None` is 256 on a GPU, and 64 on the CPU.
        """
        if not isinstance(name_or_folder, str | os.PathLike):
            raise TypeError(
                f"name_or_folder needs to be a string or a path, got {type(name_or_folder).__name__}. For a loaded "
                "model, use Decoder.from_transformers"
            )
        device = resolve_device(device)
        require_supported(device)
        _check_options(linear_mode, cache_tokens, max_sequences)
        dtype = None if dtype is None else checked_dtype(dtype)
        if quantize is not None:
            check_quantize(quantize, dtype, linear_mode)
        source, model, tokenizer = from_checkpoint(
            name_or_folder, revision, adapter, device, dtype, linear_mode, quantize
        )
        return cls(source, model, tokenizer, use_generation_config, cache_tokens, max_sequences)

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
        use_generation_config: bool = False,
        cache_tokens: int | None = None,
        max_sequences: int | None = None,
    ) -> "Decoder":
        """Takes a loaded transformers model, with LoRA or without, which is left as it is.

        If every weight has that device and dtype, all are shared, and each call sees the model as it is then.
        Otherwise all are copied, and later changes to the model do not show. `shares_weights` tells which.

        Args:
            device, dtype: `None` keeps the model's.
            copy: copies them in any case. That lets the decoder join matrices, which makes a step faster.
        """
        _check_options(linear_mode, cache_tokens, max_sequences)
        hf_model = bare_model(hf_model)
        device = resolve_device(hf_model.device if device is None else device)
        source = shared_or_copied(hf_model, device, supported_dtype(hf_model, device, dtype), linear_mode, copy)
        return cls(source, hf_model, tokenizer, use_generation_config, cache_tokens, max_sequences)

    @property
    def config(self) -> ModelConfig:
        return self._model.config

    @property
    def device(self) -> torch.device:
        return self._engine.source.device

    @property
    def dtype(self) -> torch.dtype:
        return self._engine.source.dtype

    @property
    def shares_weights(self) -> bool:
        """Whether the weights are those of the model that `from_transformers` took, and follow it."""
        return isinstance(self._engine.source, SharedModel)

    @property
    def lm_head(self) -> Tensor:
        """The output matrix `[vocab, hidden]`, from which a `CandidateHead` is made."""
        return self._model.lm_head

    @property
    def defaults(self) -> Settings:
        """What a prompt gets for each setting that is not passed."""
        return self._defaults.changed({"eos_token_ids": self.eos_token_ids})

    @property
    def _model(self) -> Transformer:
        return self._engine.source.current()

    def generate(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: Each[int] = None,
        draft: "Literal['ngram', 'self'] | Decoder | Drafter | None" = None,
        draft_tokens: int = 4,
        temperature: Each[float] = None,
        top_k: Each[int] = None,
        top_p: Each[float] = None,
        seed: Each[int] = None,
        eos_token_ids: Each[Iterable[int]] | int = None,
        *,
        min_p: Each[float] = None,
        repetition_penalty: Each[float] = None,
        presence_penalty: Each[float] = None,
        frequency_penalty: Each[float] = None,
        stop: Each[Sequence[str]] = None,
        n: Each[int] = None,
        top_logprobs: Each[int] = None,
        logprobs_at_temperature: Each[bool] = None,
        draft_head: "CandidateHead | None" = None,
        draft_tree: bool = True,
        adapt: bool = True,
        on_token: OnToken | None = None,
    ) -> list[Generation]:
        """Continues each prompt. Neither the other prompts nor the drafts change a prompt's result.

        Each setting is one value, or a list with one for each prompt. `None` takes it from `defaults`: 128 new tokens,
        greedy, with no filter and no penalty. If prompts fail, the others still finish, and then a `GenerationError`
        holds every result.

        Args:
            prompts: strings, which get no chat template; lists of token ids; or lists of chat messages.
            draft: guesses up to `draft_tokens` ahead, which one pass verifies. `"ngram"` looks them up in the text so
                far. `"self"` does that or runs an int4 copy of the model. A smaller `Decoder` whose ids mean the same
                samples them; or pass a `Drafter` of your own.
            temperature, top_k, top_p, min_p: as in `samebits.sample`. Temperature 0 is greedy.
            seed: is mixed with the prompt's tokens, so different prompts draw independently.
            eos_token_ids: `None` is the model's own; an empty list never stops early.
            repetition_penalty: divides the positive logits, and multiplies the others, of the tokens in the text.
            presence_penalty, frequency_penalty: lower the logit of each new token so far: once, and for each time.
            stop: strings at which a text ends.
            n: how many samples of a prompt, which are adjacent in the results. Sample `i` has the seed `seed + i`.
            top_logprobs: how many of the likeliest tokens to list at each new token.
            logprobs_at_temperature: gives log-probabilities at the sampling temperature, in place of 1.
            draft_head: a `CandidateHead` on the drafting model's `lm_head`, which it uses in place of its full head.
            draft_tree: lets a model's second guess at each token be verified too.
            adapt: shortens drafts, or leaves them out, where they do not pay. `False` always asks for `draft_tokens`.
            on_token: called as `on_token(index, token, logits)` for each new token as it comes, with the index of its
                result. `logits [vocab]` is valid only during the call.
        """
        with self.stream(
            prompts, max_new_tokens, draft=draft, draft_tokens=draft_tokens, draft_head=draft_head,
            draft_tree=draft_tree, adapt=adapt, on_token=on_token, temperature=temperature,
            top_k=top_k, top_p=top_p, min_p=min_p, repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty, frequency_penalty=frequency_penalty, seed=seed, n=n, stop=stop,
            eos_token_ids=eos_token_ids, top_logprobs=top_logprobs, logprobs_at_temperature=logprobs_at_temperature,
        ) as stream:  # fmt: skip
            finished = dict(stream)
        results = [finished[index] for index in range(len(finished))]
        if failed := [index for index, result in enumerate(results) if result.error is not None]:
            others = f" So did {len(failed) - 1} more." if len(failed) > 1 else ""
            first = f"{'prompt' if n is None else 'result'} {failed[0]} {results[failed[0]].error}"
            raise GenerationError(f"{first}.{others} This error's .results holds every result", results)
        return results

    def stream(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: Each[int] = None,
        *,
        draft: "Literal['ngram', 'self'] | Decoder | Drafter | None" = None,
        draft_tokens: int = 4,
        draft_head: "CandidateHead | None" = None,
        draft_tree: bool = True,
        adapt: bool = True,
        on_token: OnToken | None = None,
        **settings: Any,
    ) -> Stream:
        """Takes the arguments of `generate`, and gives each result as it finishes. A failed prompt raises nothing."""
        work = self._drafting(draft, draft_tokens, draft_head, draft_tree, adapt)
        work = work._replace(keeps_logits=on_token is not None)

        def prepare(config: ModelConfig) -> list[Request]:
            encoded = self._encoded("prompts", prompts, config)
            each = for_each_prompt(self.defaults, {"max_new_tokens": max_new_tokens, **settings}, len(encoded))
            samples = ((number, sample) for number, own in enumerate(each) for sample in own.samples())
            pieces = Pieces(self.tokenizer)
            return [
                Request(f"prompt {number}", encoded[number], sample, config.context, pieces, index, on_token)
                for index, (number, sample) in enumerate(samples)
            ]

        return Stream(self._engine, prepare, work)

    def score(self, token_lists: Sequence[Prompt], temperature: Each[float] = 1.0) -> list[Tensor]:
        """For each list, float32 `[len - 1]`: the log-probability of each next token, with the bits of `generate`'s.

        Only a few hundred rows of logits exist at a time. Temperature 0 counts as 1, as it does there.
        """

        def prepare(config: ModelConfig) -> list[Scoring]:
            texts = self._encoded("token_lists", token_lists, config, beyond_context=1)
            each = for_each_prompt(Settings(logprobs_at_temperature=True), {"temperature": temperature}, len(texts))
            return [Scoring(f"prompt {number}", text, each[number]) for number, text in enumerate(texts)]

        tasks = self._engine.finish(prepare, Work(picks=False))
        return [torch.tensor(task.logprobs, dtype=torch.float32, device=self.device) for task in tasks]

    def logits(self, token_ids: Prompt, rows_per_pass: int | None = None) -> Tensor:
        """The logits after each token, `[len, vocab]`. Every `rows_per_pass` gives the same bits."""
        if rows_per_pass is not None:
            require_count("rows_per_pass", rows_per_pass, 1)

        def prepare(config: ModelConfig) -> list[AllLogits]:
            ids = checked_prompt("token_ids", token_ids, self.tokenizer, config)
            logits = torch.empty((len(ids), config.vocab_size), dtype=self.dtype, device=self.device)
            return [AllLogits("token_ids", ids, logits)]

        return self._engine.finish(prepare, Work(picks=False, keeps_logits=True, rows=rows_per_pass))[0].logits

    def load_weights(self, state_dict: Mapping[str, Tensor], *, strict: bool = True) -> None:
        """Writes weights in place, under transformers' or peft's names: all, or after an error none. Graphs stay valid.

        They may have any device and floating dtype, and are quantised if the decoder's are. If the decoder shares a
        model's weights, those are what is written.

        Args:
            strict: if false, weights that are left out stay as they are.
        """
        self._engine.source.load(state_dict, strict)
        self._engine.self_drafts.is_stale = True

    def release_cache(self) -> None:
        """Gives back the memory of the KV cache, the graphs and an int4 copy. The next call makes them again."""
        self._engine.workspaces.release()
        self._engine.self_drafts.release()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def _encoded(
        self, argument: str, prompts: Sequence[Prompt], config: ModelConfig, beyond_context: int = 0
    ) -> list[list[int]]:
        encoded = checked_prompts(argument, prompts, self.tokenizer, config, beyond_context)
        if getattr(prompts, "ndim", None) == 2:
            require_unpadded(encoded, self.tokenizer, self._edges, self.eos_token_ids)
        return encoded

    def _drafting(
        self, draft: object, draft_tokens: int, draft_head: "CandidateHead | None", draft_tree: bool, adapt: bool
    ) -> Work:
        require_count("draft_tokens", draft_tokens, 0)
        for name, switch in (("draft_tree", draft_tree), ("adapt", adapt)):
            if not isinstance(switch, bool):
                raise TypeError(f"{name} needs to be True or False, got {switch!r}")
        return Work(self._draft_source(draft, draft_head), draft_tokens, draft_tree, adapt)

    def _draft_source(self, draft: object, head: "CandidateHead | None") -> DraftSource:
        if isinstance(draft, Decoder):
            if draft.device != self.device:
                raise ValueError(f"draft needs to be on {self.device} like the target, got {draft.device}")
            if self.tokenizer is not None and not any(draft.tokenizer is t for t in (None, self._agreeing_tokenizer)):
                require_same_meanings(self.tokenizer, draft.tokenizer)
                self._agreeing_tokenizer = draft.tokenizer
            model = draft._model
            return DraftModel(model, None if head is None else checked_shortlist(head, model.lm_head))
        if isinstance(draft, str) and draft == "self":
            return SelfDraft(None if head is None else checked_shortlist(head, self.lm_head))
        if head is not None:
            raise ValueError("draft_head needs draft to be a Decoder or 'self': the target always uses its full head")
        if draft is None or isinstance(draft, Drafter):
            return draft
        if not isinstance(draft, str) or draft != "ngram":
            got = repr(draft) if isinstance(draft, str) else type(draft).__name__
            raise ValueError(f"draft needs to be None, 'ngram', 'self', a Decoder or a Drafter, got {got}")
        return "ngram"


def _check_options(linear_mode: LinearMode, cache_tokens: int | None, max_sequences: int | None) -> None:
    check_linear_mode("linear_mode", linear_mode)
    for name, count in (("cache_tokens", cache_tokens), ("max_sequences", max_sequences)):
        if count is not None:
            require_count(name, count, 1)
