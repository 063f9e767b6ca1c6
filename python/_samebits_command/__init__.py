"""Starts the `samebits` command. It is outside the package, because importing that imports torch, for seconds."""

import signal


def main() -> int:
    """During the import, Ctrl-C ends the process at once, with no traceback."""
    handler = signal.getsignal(signal.SIGINT)
    if handler is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from samebits import cli

    signal.signal(signal.SIGINT, handler)
    return cli.main()
