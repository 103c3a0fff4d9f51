"""The persistent state of a sweep (trials.json), which suffices to resume it and to report it."""

import csv
import io
import json
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from typing import Any, Literal

from distmc.config.schema import get_metric_sign
from distmc.storage.directory import StorageDirectory

ARTIFACT_TYPE, SWEEP_STATE_FILE = "distmc-sweep", "trials.json"
Status = Literal["waiting", "running", "completed", "pruned", "failed"]


@dataclass
class Trial:
    number: int  # trial 0 uses the base config unchanged
    settings: dict[str, Any]
    status: Status = "waiting"
    history: list[dict[str, float]] = field(default_factory=list)
    best_epoch: int = 0
    note: str = ""  # why the trial failed or stopped early
    crashed: bool = False  # the failure may be transient, so a resumed sweep retries the trial

    @property
    def is_finished(self) -> bool:
        return self.status not in ("waiting", "running")

    def format_settings(self) -> dict[str, str]:
        """Return the formatted values, keyed by setting name without its section."""
        return {name.partition(".")[2]: format_value(v) for name, v in self.settings.items()}

    def get_curve(self, metric: str) -> list[float]:
        """Return the validation `metric` of each epoch."""
        return [record[f"valid_{metric}"] for record in self.history]

    def get_metric(self, metric: str) -> float | None:
        """Return the validation `metric` at `best_epoch`, or None before the first epoch."""
        return self.get_curve(metric)[self.best_epoch - 1] if self.history else None


@dataclass
class SweepState:
    model: str
    metric: str
    epochs: int  # per trial, unless it stops early
    trials: list[Trial] = field(default_factory=list)
    seconds: float = 0.0  # elapsed time, accumulated across restarts

    @classmethod
    def load(cls, directory: StorageDirectory) -> "SweepState | None":
        """Return the state saved in `directory`, or None if there is none."""
        if (fields := directory.read_manifest(ARTIFACT_TYPE, SWEEP_STATE_FILE)) is None:
            return None
        return cls(trials=[Trial(**trial) for trial in fields.pop("trials")], **fields)

    def save(self, directory: StorageDirectory) -> None:
        directory.write_manifest(ARTIFACT_TYPE, asdict(self), SWEEP_STATE_FILE)

    def take_snapshot(self) -> "SweepState":
        """Return a copy that another thread can read while the sweep updates its trials."""
        return replace(self, trials=[replace(trial) for trial in self.trials])

    def copy_started_trials(self) -> "SweepState":
        """Return a snapshot without the waiting trials."""
        trials = self.take_snapshot().trials
        return replace(self, trials=[trial for trial in trials if trial.status != "waiting"])

    def get_loss(self, trial: Trial) -> float:
        """Return the metric of `trial`, signed so that lower is better, or infinity if missing."""
        value = trial.get_metric(self.metric)
        return float("inf") if value is None else get_metric_sign(self.metric) * value

    @property
    def best_trial(self) -> Trial | None:
        completed = [trial for trial in self.trials if trial.status == "completed"]
        return min(completed, key=self.get_loss, default=None)

    @property
    def total_epochs(self) -> int:
        return sum(len(trial.history) for trial in self.trials)

    def format_trial(self, trial: Trial) -> str:
        """Return the log line for `trial`. An asterisk marks the best trial so far."""
        fields = [f"trial {trial.number:<3} {trial.status:9} after {len(trial.history):2} epochs"]
        if (value := trial.get_metric(self.metric)) is not None:
            fields.append(f"{self.metric} {value:.4f} {'*' if trial is self.best_trial else ' '}")
        fields += [f"{name}={text}" for name, text in trial.format_settings().items()]
        return "  ".join([*fields, trial.note]).rstrip()

    def format_summary(self) -> str:
        counts = Counter(trial.status for trial in self.copy_started_trials().trials)
        text = ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
        text += f"; {self.total_epochs:,} epochs in {timedelta(seconds=round(self.seconds))}"
        if best := self.best_trial:
            text += f"; the best is trial {best.number}, with {self.metric} "
            text += f"{best.get_metric(self.metric):.4f}"
        return text.removeprefix("; ")

    def summarize_result(self, best_trial: Trial) -> dict[str, Any]:
        """Return the `sweep` entry of metrics.json."""
        return {"trials": len(self.copy_started_trials().trials), "epochs": self.total_epochs} | {
            "winner": best_trial.number,
            "settings": best_trial.settings,
            "metric": self.metric,
            "best": best_trial.get_metric(self.metric),
            "first": self.trials[0].get_metric(self.metric),
        }

    def build_leaderboard(self, max_rows: int | None = None) -> list[dict[str, str]]:
        """Return formatted rows: the best trial, then the others by status and loss.

        With `max_rows`, for the terminal, the `note` column is omitted.
        """
        state = self.copy_started_trials()
        best, order = state.best_trial, ["running", "completed", "pruned", "failed"]
        state.trials.sort(key=lambda t: (t is not best, order.index(t.status), self.get_loss(t)))
        return [
            {"trial": str(trial.number), "status": trial.status}
            | {"epochs": f"{len(trial.history)}/{self.epochs}"}
            | {self.metric: f"{trial.get_metric(self.metric):.4f}" if trial.history else ""}
            | trial.format_settings()
            | ({} if max_rows else {"note": trial.note})
            for trial in state.trials[:max_rows]
        ]

    def to_csv(self) -> str:
        """Return the content of trials.csv."""
        rows = [
            {"trial": trial.number, "epochs": len(trial.history), "status": trial.status}
            | {"rmse": trial.get_metric("rmse")}
            | trial.settings
            | {self.metric: trial.get_metric(self.metric), "note": trial.note}
            for trial in self.trials
        ]
        writer = csv.DictWriter(buffer := io.StringIO(), list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        return buffer.getvalue()


def format_value(value: Any) -> str:
    """Format a setting's value for a table cell or an axis label."""
    if isinstance(value, float):
        return f"{value:.3g}"
    return value if isinstance(value, str) else json.dumps(value)
