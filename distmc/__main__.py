"""Entry point of the `distmc` command and `python -m distmc`."""

import atexit
import os
import sys
from contextlib import suppress

from distmc.runtime.process import reduce_garbage_collection


def run_command() -> None:
    """Run the CLI and skip interpreter finalization, which takes over a second with torch loaded.

    Threads are still joined and `atexit` handlers still run: `exit_process` is registered first,
    so it runs last.
    """
    exit_code = None

    @atexit.register
    def exit_process() -> None:
        if isinstance(exit_code, int):
            with suppress(OSError, ValueError):  # fall back to the normal exit, which reports it
                for stream in filter(None, (sys.stdout, sys.stderr)):
                    stream.flush()
                os._exit(exit_code)

    reduce_garbage_collection()
    from distmc.cli import main

    try:
        main()
    except SystemExit as error:
        exit_code = error.code
        raise


if __name__ == "__main__":
    run_command()
