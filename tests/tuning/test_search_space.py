"""Search spaces and algorithms, without a cluster: a synthetic objective replaces training."""

import math

import pytest

import distmc
from distmc import DistmcError
from distmc.config import load_config
from distmc.config.loading import override_config
from distmc.distributed.searcher import Sweep
from distmc.pipeline.run_directory import RunDirectory
from distmc.pipeline.tune import _get_sweep_identity
from distmc.tuning.search import validate_search_space
from distmc.tuning.search_space import list_spaces, load_space
from distmc.tuning.sweep_state import SweepState

RATE = "training.learning_rate"


def make_sweep(settings, trials=None, minutes=None, state=None, **options):
    base = load_config("deep-mmmf")
    space = load_space({"settings": settings}, base, (), **options)
    return Sweep(space, base, state or SweepState("deep-mmmf", "rmse", 30), trials, minutes)


def run_trials(sweep):
    while trial := sweep.get_next_trial():
        distance = abs(math.log10(trial.settings.get(RATE, 1) / 1e-4))
        trial.history, trial.best_epoch, trial.status = [{"valid_rmse": distance}], 1, "completed"
    return [trial.settings for trial in sweep.state.trials]


@pytest.mark.parametrize("name", list_spaces())
def test_builtin_space_is_valid_and_first_trial_uses_preset(name):
    base = load_config(name)
    space = load_space(None, base, ())
    validate_search_space(space, base)
    sweep = Sweep(space, base, SweepState(name, "rmse", 1), 5, None)
    run_trials(sweep)
    configs = [override_config(base, trial.settings) for trial in sweep.state.trials]
    assert configs[0] == base
    assert len({config.to_yaml() for config in configs}) == 5


def test_grid_visits_each_point_once_and_parses_numeric_strings():
    tried = run_trials(
        make_sweep({RATE: ["1e-3", 0.001, 0.008], "model.rank": [8, 64]}, search="grid")
    )
    assert [tuple(values.values()) for values in tried] == [
        *((0.008, 64), (0.001, 8), (0.001, 64), (0.008, 8))
    ]


def test_random_search_covers_ranges_and_resumes_deterministically():
    settings = {RATE: {"low": 1e-5, "high": 0.1, "log": True}, "model.rank": {"low": 2, "high": 5}}
    uninterrupted = run_trials(make_sweep(settings, trials=200))[1:]
    assert {values["model.rank"] for values in uninterrupted} == {2, 3, 4, 5}
    assert 75 < sum(values[RATE] < 1e-3 for values in uninterrupted) < 125
    run_trials(first := make_sweep(settings, trials=7))
    assert run_trials(make_sweep(settings, trials=200, state=first.state))[1:] == uninterrupted


def test_sweep_stops_when_space_is_exhausted():
    assert len(run_trials(make_sweep({"model.rank": [8, 16]}, trials=50))) == 3


def test_optuna_converges_faster_than_random_search():
    settings = {RATE: {"low": 1e-8, "high": 1, "log": True}, "model.rank": [8, 16]}

    def count_near_optimum(search):
        tried = run_trials(make_sweep(settings, 50, search=search))
        return sum(1e-5 < values[RATE] < 1e-3 for values in tried[20:])

    assert count_near_optimum("optuna") > 15 > count_near_optimum("random")


def test_time_budget_spans_restarts_and_exempts_first_trial():
    sweep = make_sweep(
        {"model.rank": [8]}, minutes=1, state=SweepState("deep-mmmf", "rmse", 30, [], 61)
    )
    assert sweep.suggest("first")["deadline"] == math.inf
    assert sweep.suggest("second") == sweep.FINISHED


def test_resumed_sweep_retries_only_crashed_trials():
    run_trials(first := make_sweep({RATE: [0.1, 0.2], "model.rank": [8]}, search="grid"))
    for trial in first.state.trials[1:]:
        trial.status, trial.crashed = "failed", trial.number == 2
    resumed = make_sweep({"model.rank": [8], RATE: [0.1, 0.2]}, state=first.state, search="grid")
    assert (resumed.get_next_trial().number, resumed.get_next_trial()) == (2, None)


def test_sweep_of_version_0_1_0_resumes_with_another_grace(tmp_path):
    base, run = load_config("deep-mmmf"), RunDirectory(tmp_path, overwrite=False)
    space, stored = load_space(None, base, ()), base.replace_training(batch_size=7)
    released = _get_sweep_identity(space, 1, run) | {"the space's grace": 0.1}
    with run.open_run(base, "key", stored, released):
        SweepState("deep-mmmf", "rmse", 30).save(run.checkpoints)
    assert space.grace != 0.1
    with run.open_run(base, "key", base, _get_sweep_identity(space, 1, run)) as config:
        assert config == stored


def test_pinned_setting_is_removed_from_space():
    assert "model.dropout" not in load_space(None, load_config(), ["model.dropout"]).settings


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": "nowhere"}, "neither a file nor one of autorec, bpmf"),
        ({"space": "deep-mmmf"}, "model.asked is a setting of autorec, deep-mmmf alone"),
        ({"space": {"settings": {"model.dropuot": [0]}}}, "did you mean model.dropout"),
        ({"space": {"settings": {"model.dropout": [0, 1]}}}, "model.dropout = 1"),
        ({"space": {"settings": {"model.dropout": []}}}, "model.dropout has no values"),
        ({"space": {"settings": {"model.dropout": 0.1}}}, "model.dropout: expected a dotted name"),
        ({"space": {"settings": {"model": {"dropout": [0]}}}}, "model: expected a dotted name"),
        ({"space": {"settings": {"training": [{"l2": 0}]}}}, "mappings as values"),
        ({"space": {"settings": {"model.beta": {"low": 0, "high": 1, "log": True}}}}, "above 0"),
        ({"space": {"settings": {"model.width": {"low": 0, "high": 9}}}}, "model.width = 0"),
        ({"space": {"settings": {"training.epochs": [2]}}}, "share one schedule"),
        ({"space": {"settings": {"seed": [2]}}}, "share one split"),
        ({"space": {"settings": {"training.l2": [0.1]}}}, "l2 is an alternative"),
        ({"space": {"model.dropout": [0]}}, "list it under `settings`"),
        ({"space": {"settings": {"model.beta": [1]}, "grace": 0.01}}, "grace"),
        ({"space": {"settings": {RATE: [1]}}, "config": "bpmf"}, "has no effect on bpmf"),
        ({"search": "grid"}, "a grid needs a list"),
        ({"metric": "auc"}, "'rmse', 'mae', 'nmae', 'mrr', 'mrr@10' or 'ndcg'"),
        ({"metric": "ndcg@10", "config": "deep-mmmf"}, "deep-mmmf has no ranker"),
        ({"config": "best"}, "one member at a time"),
        ({"trials": 0}, "--trials 0"),
        ({"minutes": -1}, "--minutes -1"),
        ({"gpu_share": 0.5, "workers": 2}, "must be 1 if --workers is above 1"),
        ({"workers": 0}, "--workers 0"),
    ],
)
def test_invalid_options_are_rejected_before_reading_data(options, message):
    with pytest.raises(DistmcError, match=message):
        distmc.tune("never-read.csv", **options)
