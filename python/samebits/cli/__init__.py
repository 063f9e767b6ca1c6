"""The `samebits` command. Each subcommand is a module with `add_arguments(parser)` and `run(arguments)`."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence

from samebits import __version__
from samebits.cli import factorize, generate, info

_COMMANDS = {"generate": generate, "factorize": factorize, "info": info}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="samebits", description="Decoding whose bits do not depend on the batch.")
    parser.add_argument("--version", action="version", version=f"samebits {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    return parser


def _report(kind: str, problem: object) -> None:
    message = next(iter(str(problem).strip().splitlines()), type(problem).__name__)
    print(f"samebits: {kind}: {message}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0, 1 for a check that failed, and 2 for an error."""
    arguments = _parser().parse_args(argv)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _report("warning", message)
            status: int = _COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's own last flush would fail too
        return 141
    except (ImportError, MemoryError, OSError, RuntimeError, ValueError) as error:
        _report("error", error)
        return 2
