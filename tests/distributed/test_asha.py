import numpy as np
import pytest
from ray.tune.experiment import Trial as TuneTrial

from distmc.distributed.asha import ResumableScheduler, summarize_history
from distmc.tuning.search_space import SearchSpace
from distmc.tuning.sweep_state import SweepState, Trial

SPACE = SearchSpace(settings={"model.rank": [1]})
EPOCHS = 30


def add_trial(scheduler, trial):
    tune_trial = TuneTrial("any", config={"number": trial.number}, stub=True)
    scheduler.on_trial_add(None, tune_trial)
    return tune_trial


def should_prune(scheduler, tune_trial, history, metric="rmse"):
    result = summarize_history(history, metric)
    return scheduler.on_trial_result(None, tune_trial, result) == scheduler.STOP


def count_trial_epochs(offsets, metric="rmse", restart=False):
    """Run one trial per entry of `offsets` in sequence, and return their epoch counts.

    A trial's loss is `offset + 1 / epoch`.
    """
    state = SweepState("any", metric, EPOCHS)
    scheduler, sign = ResumableScheduler(SPACE, state), -1 if metric == "ndcg" else 1
    for number, offset in enumerate(offsets):
        state.trials.append(trial := Trial(number, {}))
        tune_trial = add_trial(scheduler, trial)
        for epoch in range(1, EPOCHS + 1):
            if restart:
                tune_trial = add_trial(scheduler := ResumableScheduler(SPACE, state), trial)
            trial.history.append({f"valid_{metric}": sign * (offset + 1 / epoch)})
            if should_prune(scheduler, tune_trial, trial.history, metric):
                break
        trial.status = "completed" if epoch == EPOCHS else "pruned"
    return [len(trial.history) for trial in state.trials]


@pytest.mark.parametrize("metric", ["rmse", "ndcg"])
def test_top_third_is_promoted_at_each_rung(metric):
    assert count_trial_epochs([5, 6, 1, 9, 9, 9, 9, 4.9, 0], metric) == [
        30,
        3,
        30,
        3,
        3,
        3,
        3,
        9,
        30,
    ]


def test_scheduler_restored_from_sweep_state_makes_the_same_decisions():
    offsets = np.random.default_rng(0).random(20)
    assert count_trial_epochs(offsets, restart=True) == count_trial_epochs(offsets)
    assert {3, 9, 30} == set(count_trial_epochs(offsets))


@pytest.mark.parametrize(("epochs", "expected"), [(10, [False, True]), (1, [False, False])])
def test_first_trial_and_last_epoch_are_never_pruned(epochs, expected):
    trials = [Trial(0, {}), Trial(1, {}), Trial(2, {}, "completed", [{"valid_rmse": 1}])]
    scheduler = ResumableScheduler(SPACE, SweepState("any", "rmse", epochs, trials))
    tune_trials = [add_trial(scheduler, trial) for trial in trials[:2]]
    assert [should_prune(scheduler, t, [{"valid_rmse": 9}]) for t in tune_trials] == expected
