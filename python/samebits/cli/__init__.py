"""The `samebits` command. Each subcommand is a module with `add_arguments(parser)` and `run(arguments)`."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress

from samebits import __version__
from samebits._errors import is_out_of_memory, one_line
from samebits.cli import check, factorize, generate, info, verify
from samebits.cli.terminal import printable

_COMMANDS = {"generate": generate, "verify": verify, "check": check, "factorize": factorize, "info": info}
_SELF_EXPLANATORY = (ImportError, OSError, RuntimeError, ValueError)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="samebits", description="Decoding whose bits do not depend on the batch.")
    parser.add_argument("--version", action="version", version=f"samebits {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    return parser


def _report(line: str) -> None:
    """A message may quote a model's files, so it is escaped like the model's text."""
    with suppress(OSError):
        print(printable(line, sys.stderr), file=sys.stderr, flush=True)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    _report(f"samebits: warning: {one_line(Warning(message))}")


def _describe(error: Exception) -> str:
    if is_out_of_memory(error):
        return f"too little memory: {one_line(error)}"
    return one_line(error) if isinstance(error, _SELF_EXPLANATORY) else f"{type(error).__name__}: {one_line(error)}"


def _run(argv: Sequence[str] | None) -> int:
    arguments = _parser().parse_args(argv)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        status: int = _COMMANDS[arguments.command].run(arguments)
    sys.stdout.flush()
    return status


def _drop_unwritable_output() -> None:
    """Otherwise Python's own last flush would fail too, and say so."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status: 0; 1 for a failed check or prompt; 2 for an error; 130 for Ctrl-C; 141 for a closed pipe."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # closed before the command started
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    try:
        return _run(argv)
    except KeyboardInterrupt:
        _report("")
        return 130
    except BrokenPipeError:
        return 141
    except Exception as error:  # a damaged file can make a tokenizer or a template raise anything
        if sys.flags.dev_mode:
            raise
        _report(f"samebits: error: {_describe(error)}")
        return 2
    finally:
        _drop_unwritable_output()
