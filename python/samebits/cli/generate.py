"""Continue a prompt, or every prompt of a file, greedily or by sampling, with or without drafts."""

import argparse
from typing import Any

from samebits.cli import generate_file, generate_one
from samebits.cli.options import positive
from samebits.decoder import Decoder
from samebits.decoder.loading import DTYPES
from samebits.decoder.settings import checked_settings
from samebits.factors import CandidateHead
from samebits.ops.quantized_weight import WEIGHT_FORMATS

_SETTINGS: dict[str, dict[str, Any]] = {
    "max_new_tokens": {"type": positive, "metavar": "N", "help": "default: 128"},
    "temperature": {"type": float, "metavar": "T", "help": "default: 0, which is greedy"},
    "top_k": {"type": int, "metavar": "K", "help": "default: 0, which keeps every token"},
    "top_p": {"type": float, "metavar": "P", "help": "default: 1, which keeps every token"},
    "min_p": {"type": float, "metavar": "P", "help": "default: 0, which keeps every token"},
    "repetition_penalty": {"type": float, "metavar": "X", "help": "default: 1, which is none"},
    "presence_penalty": {"type": float, "metavar": "X", "help": "default: 0"},
    "frequency_penalty": {"type": float, "metavar": "X", "help": "default: 0"},
    "seed": {"type": int, "metavar": "N", "help": "default: 0"},
    "stop": {"action": "append", "metavar": "TEXT", "help": "end at this text; may be repeated"},
}
_FILE_SETTINGS: dict[str, dict[str, Any]] = {
    "n": {"type": positive, "metavar": "N", "help": "samples of each prompt; default: 1"},
    "top_logprobs": {"type": int, "metavar": "N", "help": "list this many of the likeliest tokens at each token"},
    "logprobs_at_temperature": {"action": "store_true", "default": None, "help": "and not at temperature 1"},
}


def _flag(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub name or a folder")
    # With nargs="?", argparse would not find a prompt that follows a flag.
    prompt = parser.add_argument("prompt", help="put into the model's chat template, if it has one; or use --input")
    prompt.required = False
    parser.add_argument(
        "--check",
        action="store_true",
        help="decode the prompt again without drafts, and exit with 1 if any bit differs",
    )

    settings = parser.add_argument_group("settings")
    for name, options in _SETTINGS.items():
        settings.add_argument(_flag(name), **options)
    settings.add_argument(
        "--use-generation-config", action="store_true", help="take the defaults from the model's generation_config.json"
    )

    files = parser.add_argument_group("a file of prompts")
    files.add_argument(
        "--input", metavar="FILE", help='on each line {"prompt": ...} or {"messages": ...}, and settings'
    )
    files.add_argument("--output", metavar="FILE", help="the run file; if it is unfinished, the run goes on in it")
    files.add_argument(
        "--server", metavar="URL", help="ask a vLLM server for the results, so that they can be verified"
    )
    for name, options in _FILE_SETTINGS.items():
        files.add_argument(_flag(name), **options)

    drafts = parser.add_argument_group("drafts")
    drafts.add_argument(
        "--draft",
        metavar="ngram|self|MODEL",
        help="guess tokens from the text so far, with an int4 copy or with a smaller model, and verify them",
    )
    drafts.add_argument("--draft-head", metavar="FILE", help="the draft model's factors, from `samebits factorize`")
    drafts.add_argument("--no-adapt", action="store_true", help="always ask for all of --draft-tokens")
    drafts.add_argument("--no-tree", action="store_true", help="leave out a drafting model's second guesses")
    drafts.add_argument("--draft-tokens", type=positive, default=4, metavar="N", help="default: %(default)s")

    loading = parser.add_argument_group("the model")
    loading.add_argument("--revision", help="a branch, tag or commit of a model on the hub")
    loading.add_argument("--device", help="cpu, cuda or cuda:N; default: the GPU, if there is one")
    loading.add_argument("--dtype", choices=DTYPES, help="default: the checkpoint's")
    loading.add_argument("--quantize", choices=WEIGHT_FORMATS, help="round the layers' weights as they are loaded")
    loading.add_argument("--cache-tokens", type=positive, metavar="N", help="default: as memory allows")
    loading.add_argument("--max-sequences", type=positive, metavar="N", help="default: 256 on a GPU, and 64 on the CPU")


def _check_flags(arguments: argparse.Namespace) -> None:
    if arguments.draft_head is not None and arguments.draft in (None, "ngram"):
        raise ValueError("--draft-head needs --draft MODEL or --draft self")
    if arguments.draft is None and (arguments.no_adapt or arguments.no_tree):
        raise ValueError(f"{'--no-adapt' if arguments.no_adapt else '--no-tree'} needs --draft")
    if arguments.server is not None and (arguments.draft or arguments.quantize):
        raise ValueError("--server takes neither --draft nor --quantize: the server runs the model")
    if (arguments.prompt is None) == (arguments.input is None):
        raise ValueError("it needs either a prompt, or --input and --output")
    if arguments.input is None:
        if given := [name for name in ("output", "server", *_FILE_SETTINGS) if getattr(arguments, name) is not None]:
            raise ValueError(f"{_flag(given[0])} needs --input")
    elif arguments.output is None:
        raise ValueError("--input needs --output")
    elif arguments.check:
        raise ValueError("--check needs a prompt. To check a file's results, run `samebits verify` on the output")


def _load(arguments: argparse.Namespace) -> tuple[Decoder, dict[str, Any]]:
    """The model, and the arguments of `generate` that make it draft."""
    options = ("revision", "quantize", "use_generation_config", "cache_tokens", "max_sequences")
    target = Decoder.from_pretrained(
        arguments.model, arguments.device, arguments.dtype, **{name: getattr(arguments, name) for name in options}
    )
    draft, head = arguments.draft, None
    if draft not in (None, "ngram", "self"):
        try:
            draft = Decoder.from_pretrained(draft, target.device, arguments.dtype, quantize=arguments.quantize)
        except OSError as error:
            raise OSError(f"--draft needs ngram, self or a model: {error}") from error
    if arguments.draft_head is not None:
        head = CandidateHead.from_file(arguments.draft_head, (target if draft == "self" else draft).lm_head, max_rows=1)
    drafting = {"draft": draft, "draft_tokens": arguments.draft_tokens, "draft_head": head}
    return target, drafting | {"draft_tree": not arguments.no_tree, "adapt": not arguments.no_adapt}


def run(arguments: argparse.Namespace) -> int:
    _check_flags(arguments)
    settings = checked_settings({name: getattr(arguments, name) for name in (*_SETTINGS, *_FILE_SETTINGS)})
    command = generate_one if arguments.input is None else generate_file
    status: int = command.run(arguments, settings, lambda: _load(arguments))
    return status
