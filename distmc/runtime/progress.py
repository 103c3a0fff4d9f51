"""Progress reporting for long-running jobs."""

from datetime import timedelta
from time import monotonic

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table

from distmc.errors import escape_unprintable, redact_secrets

LOG_INTERVAL_SECONDS = 30


class Progress:
    """A progress listener that ignores all events. Subclasses display or forward them."""

    def log_message(self, text: str) -> None:
        """Log `text` on its own line."""

    def update_task(self, task: str, done: int, total: int) -> None:
        """Report that `done` of `total` examples are processed. `done == 0` starts `task`."""

    def report_epoch(self, history: list[dict[str, float]], best_epoch: int) -> None:
        """Report a completed epoch, whose metrics are the last record of `history`."""

    def show_table(self, title: str, rows: list[dict[str, str]]) -> None:
        """Replace the live status table, or remove it if `rows` is empty."""

    def close(self) -> None:
        """Stop reporting. Called when the job ends, on success or failure."""


class ConsoleProgress(Progress):
    """Reports rate and remaining time to stderr: as a bar on a terminal, otherwise as log lines."""

    def __init__(self, console: Console | None = None) -> None:
        self._console = console or Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._live = Live(console=self._console, transient=True, refresh_per_second=4)
        self._start_time = self._render_time = monotonic()

    def log_message(self, text: str) -> None:
        lines = map(escape_unprintable, redact_secrets(text).split("\n"))
        self._console.print("\n".join(lines), soft_wrap=True)

    def update_task(self, task: str, done: int, total: int) -> None:
        now = monotonic()
        is_interactive = self._console.is_interactive
        if done == 0:
            self._start_time = self._render_time = now
        elif done >= total:
            self._live.stop()
        elif now - self._render_time >= (0.2 if is_interactive else LOG_INTERVAL_SECONDS):
            self._render_time = now
            rate = done / (now - self._start_time)
            remaining = timedelta(seconds=round((total - done) / rate))
            status = f"{done / total:.0%}  {rate:,.{0 if rate >= 10 else 2}f}/s  {remaining} left"
            if is_interactive:
                row = Table.grid(padding=(0, 2))
                row.add_row(task, ProgressBar(total, done, width=30), status)
                self._live.update(row)
                self._live.start(refresh=True)
            else:
                self.log_message(f"{task}  {status}")

    def show_table(self, title: str, rows: list[dict[str, str]]) -> None:
        if not (rows and self._console.is_interactive):
            self._live.stop()
            return
        columns = (Column(name, overflow="fold") for name in rows[0])
        table = Table(*columns, box=None, padding=(0, 1, 0, 0))
        for row in rows:
            table.add_row(*row.values())
        self._live.update(Group("", title, table))
        self._live.start(refresh=True)

    def close(self) -> None:
        self._live.stop()
