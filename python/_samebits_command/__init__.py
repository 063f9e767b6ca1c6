"""Starts the `samebits` command. It is outside the package, because importing that imports torch, for seconds."""

import signal

_HANDLER = signal.getsignal(signal.SIGINT)


def end_at_once_on_ctrl_c() -> None:
    """Until `main` has imported the package, Ctrl-C ends the process with no traceback."""
    if _HANDLER is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def main() -> int:
    end_at_once_on_ctrl_c()
    from samebits import cli

    signal.signal(signal.SIGINT, _HANDLER)
    return cli.main()
