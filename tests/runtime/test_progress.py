import io

import pytest
from rich.console import Console

from distmc.runtime import progress


def create_reporter(output, is_terminal):
    return progress.ConsoleProgress(Console(file=output, force_terminal=is_terminal, _environ={}))


@pytest.mark.parametrize("is_terminal", [True, False])
def test_reports_rate_and_eta_with_escape_codes_only_on_terminal(is_terminal, monkeypatch):
    now, output = [0], io.StringIO()
    monkeypatch.setattr(progress, "monotonic", lambda: now[0])
    reporter = create_reporter(output, is_terminal)
    reporter.update_task("epoch 1", 0, 240_000)
    now[0] = 40
    reporter.update_task("epoch 1", 60_000, 240_000)
    reporter.close()
    assert "25%  1,500/s  0:02:00 left" in output.getvalue()
    assert ("\x1b" in output.getvalue()) == is_terminal


@pytest.mark.parametrize("is_terminal", [True, False])
def test_live_table_is_shown_only_on_terminal(is_terminal):
    output = io.StringIO()
    reporter = create_reporter(output, is_terminal)
    reporter.show_table("1 running", [{"trial": "0", "status": "running"}])
    reporter.close()
    assert ("status" in output.getvalue()) == is_terminal
