"""Tune's ASHA scheduler, with its rungs restored from `SweepState`: Tune does not save them."""

import math
from types import SimpleNamespace
from typing import Any

from ray.tune.schedulers import ASHAScheduler

from distmc.config.schema import get_metric_sign
from distmc.tuning.search_space import SearchSpace
from distmc.tuning.sweep_state import SweepState


def summarize_history(history: list[dict[str, float]], metric: str) -> dict[str, float]:
    """Return the result that the scheduler compares: the epoch, and the lowest loss so far."""
    losses = [get_metric_sign(metric) * record[f"valid_{metric}"] for record in history]
    return {"epoch": len(history), "loss": min(losses)}


class ResumableScheduler(ASHAScheduler):
    """The `config` of each Tune trial must have the `number` of its trial in `state`."""

    def __init__(self, space: SearchSpace, state: SweepState) -> None:
        first_rung = math.ceil(round(space.grace * state.epochs, 6))
        max_t = max(first_rung, state.epochs // 2)  # a later rung would save few epochs
        super().__init__(
            "epoch", "loss", "min", max_t, first_rung, space.reduction, stop_last_trials=False
        )
        self._state = state
        for number in (trial.number for trial in state.trials if trial.is_finished):
            self.on_trial_add(None, SimpleNamespace(trial_id=number, config={"number": number}))

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        """Add `trial`, and record its stored epochs at their rungs."""
        super().on_trial_add(tune_controller, trial)
        history = self._state.trials[trial.config["number"]].history
        for epoch in range(1, len(history) + 1):
            result = summarize_history(history[:epoch], self._state.metric)
            super().on_trial_result(tune_controller, trial, result)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict) -> str:
        """Return ASHA's decision, except for a last epoch and for trial 0, the baseline."""
        decision = super().on_trial_result(tune_controller, trial, result)
        is_exempt = trial.config["number"] == 0 or result.get("epoch") == self._state.epochs
        return self.CONTINUE if is_exempt else decision
