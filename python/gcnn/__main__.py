"""The `gcnn` command, which is the same code as the Rust binary."""

import os
import signal
import sys

from ._native import run_command


def main() -> int:
    """Runs the command that the process's arguments name, and returns its exit status."""
    # Python would see Ctrl-C only after the command has ended, and it ignores SIGXFSZ, which training saves on.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if sys.platform != "win32":
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    # `bench --beside` starts its peer with the Python that has this package, and so probably PyTorch.
    os.environ.setdefault("GCNN_PYTHON", sys.executable)
    return run_command(["gcnn", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
