"""`distmc report`: renders report.html from the other files in an output directory."""

import json

from distmc.errors import DistmcError
from distmc.evaluation.comparison import COMPARISON_FILE, Comparison
from distmc.storage.directory import StorageDirectory
from distmc.training.history import HISTORY_FILE, read_history
from distmc.tuning.sweep_state import SweepState

METRICS_FILE, DETAILS_FILE, CONFIG_FILE = "metrics.json", "details.json", "config.yaml"
REPORT_FILE = "report.html"


def write_report(directory: StorageDirectory) -> StorageDirectory:
    """Write report.html, and a comparison's tables; return the location of the report.

    Raises `DistmcError` if `directory` has no finished run, sweep or comparison.
    """
    from distmc.reporting import html, tables  # Matplotlib takes half a second to import

    if directory.has_entry(COMPARISON_FILE):
        comparison = Comparison.load(directory)
        for name, format_table in tables.FORMATTERS.items():
            directory.write_bytes(name, format_table(comparison).encode())
        page = html.render_comparison(comparison)
    elif not all(map(directory.has_entry, (METRICS_FILE, DETAILS_FILE, CONFIG_FILE, HISTORY_FILE))):
        raise DistmcError(f"{directory} contains no finished run")
    elif (state := SweepState.load(directory)) is not None:
        page = html.render_sweep(state, running=False)
    else:
        metrics, details = map(json.loads, map(directory.read_bytes, (METRICS_FILE, DETAILS_FILE)))
        config = directory.read_bytes(CONFIG_FILE).decode()
        page = html.render_run(config, read_history(directory), metrics, details)
    directory.write_bytes(REPORT_FILE, page.encode())
    return directory / REPORT_FILE
