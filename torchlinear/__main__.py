"""`python -m torchlinear`, and the `torchlinear` command."""

import atexit
import gc
import sys
from collections.abc import Sequence


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # Its bindings would list each object that is left as a leak.
        gc.freeze()


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, by default on this process's arguments, and return the exit status."""
    if arguments is None:
        # The process is ours. Searching torch's objects for garbage, again and again and at exit, takes over a second.
        gc.set_threshold(20_000, 10, 100)
        atexit.register(_skip_last_collection)

    from torchlinear.cli.app import run

    return run(sys.argv[1:] if arguments is None else arguments)


if __name__ == "__main__":
    sys.exit(main())
