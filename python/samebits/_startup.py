"""The package's first import. `python -m samebits` imports all of the package, and so torch, before `__main__` runs."""

import sys

# While Python imports the packages above a module that it is to run, it has "-m" in place of the module's name.
if sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv) :][:1] == ["samebits"]:
    from _samebits_command import end_at_once_on_ctrl_c

    end_at_once_on_ctrl_c()
