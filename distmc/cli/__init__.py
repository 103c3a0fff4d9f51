"""The command-line interface."""

import multiprocessing
import os
import signal
import sys

from distmc.cli.commands import app
from distmc.errors import DistmcError, redact_secrets


def main() -> None:
    """Run the CLI. A DistmcError or OSError prints one message and exits with status 2."""
    if sys.platform == "linux":
        # Numba creates a multiprocessing lock. Under any other start method that is a named
        # semaphore, which an exit by signal leaks. distmc never forks via multiprocessing.
        multiprocessing.set_start_method("fork", force=True)
    try:
        app(prog_name="distmc")
    except (DistmcError, OSError) as error:
        print(redact_secrets(f"error: {error}"), file=sys.stderr)
        sys.exit(2)
    except SystemExit as system_exit:
        if system_exit.code in (128 + signal.SIGINT, 128 + signal.SIGTERM):
            # Cleanup has run. A normal exit would block on a thread with a stalled transfer.
            os._exit(system_exit.code)
        raise
