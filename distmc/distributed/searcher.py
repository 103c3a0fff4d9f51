"""A Tune searcher that proposes trials within a budget of trials and wall-clock time.

A proposal is a function of the seed and `SweepState`, so a sweep resumes without Tune's pickles.
"""

import itertools
import math
import time
from collections import deque
from typing import Any

from ray.tune.search import Searcher

from distmc.config import Config
from distmc.tuning.search import Values, iterate_grid, sample_settings
from distmc.tuning.search_space import Range, SearchSpace
from distmc.tuning.sweep_state import SweepState, Trial

DEFAULT_TRIAL_COUNT = 16


class Sweep(Searcher):
    """Suggests the unfinished and crashed trials of `state` first, and then appends new ones."""

    def __init__(
        self,
        space: SearchSpace,
        base: Config,
        state: SweepState,
        max_trials: int | None,
        minutes: float | None,
    ) -> None:
        super().__init__()
        self.space, self.state, self._base, self.is_stopping = space, state, base, False
        is_unbounded = minutes is not None or space.search == "grid"
        self.max_trials = max_trials or (math.inf if is_unbounded else DEFAULT_TRIAL_COUNT)
        self._start_time = time.time() - state.seconds
        self._deadline = math.inf if minutes is None else self._start_time + 60 * minutes
        for trial in (trial for trial in state.trials if trial.crashed):
            trial.status, trial.note, trial.crashed = "waiting", "", False
        self._unfinished = deque(trial for trial in state.trials if not trial.is_finished)

    def suggest(self, trial_id: str) -> Any:
        """Return the arguments of the next trial for `run_trial`; `deadline` is a Unix time."""
        if self.is_stopping or (trial := self.get_next_trial()) is None:
            return Searcher.FINISHED
        # Trial 0 has no deadline, so the best result is never worse than the base config's.
        deadline = self._deadline if trial.number else math.inf
        return {"number": trial.number, "settings": trial.settings, "deadline": deadline}

    def on_trial_complete(self, *_: Any, **__: Any) -> None:
        """Do nothing: results are read from `state`."""

    def is_past_deadline(self) -> bool:
        """Return whether the time budget is spent and trial 0 has finished."""
        return time.time() > self._deadline and any(t.is_finished for t in self.state.trials[:1])

    def get_next_trial(self) -> Trial | None:
        """Return the next trial to run, or None if the budget or the space is exhausted."""
        if self._unfinished:
            return self._unfinished.popleft()
        trials = self.state.trials
        is_spent = trials and (len(trials) >= self.max_trials or time.time() > self._deadline)
        if is_spent or (settings := self._propose_settings()) is None:
            return None
        trials.append(Trial(len(trials), settings))
        return trials[-1]

    def update_elapsed_time(self) -> None:
        self.state.seconds = time.time() - self._start_time

    def _propose_settings(self) -> Values | None:
        """Return untried settings, or None if the space is exhausted."""
        space, tried = self.space, [trial.settings for trial in self.state.trials]
        if not tried:
            return {name: self._base.to_flat_dict()[name] for name in space.settings}
        candidates = sample_settings(space, entropy := [self._base.seed, len(tried)])
        if space.search == "grid":
            candidates = iterate_grid(space)
        elif space.search == "optuna":
            candidates = itertools.chain([self._query_optuna(sum(entropy) % 2**32)], candidates)
        return next((values for values in candidates if values not in tried), None)

    def _query_optuna(self, seed: int) -> Values:
        """Query a tree-structured Parzen estimator. List values are encoded by their index."""
        import optuna
        from ray.tune.search.optuna import OptunaSearch

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        domains = self.space.settings.items()
        distributions: dict[str, Any] = {
            name: optuna.distributions.FloatDistribution(v.low, v.high, log=v.log)
            if isinstance(v, Range)
            else optuna.distributions.CategoricalDistribution(range(len(v)))
            for name, v in domains
        }
        searcher: Any = OptunaSearch(distributions, "loss", "min", seed=seed)
        for trial in self.state.trials:
            point = {name: _encode_value(trial.settings[name], v) for name, v in domains}
            if trial.status in ("completed", "pruned") and None not in point.values():
                # Optuna ranks pruned trials last: by their last epoch, then by that epoch's loss.
                losses = [loss := self.state.get_loss(trial)] * len(trial.history)
                searcher.add_evaluated_point(point, loss, False, trial.status == "pruned", losses)
        point = searcher.suggest("next")
        return {
            k: v.round_value(point[k]) if isinstance(v, Range) else v[point[k]] for k, v in domains
        }


def _encode_value(value: Any, domain: list[Any] | Range) -> Any:
    """Return the Optuna parameter, or None if `value` is outside `domain`, as trial 0's may be."""
    if isinstance(domain, Range):
        return float(value) if domain.low <= value <= domain.high else None
    return domain.index(value) if value in domain else None
