"""Loads a sweep's report in Chromium, and its event files with TensorBoard's reader."""

import re

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

from distmc.reporting import html, sweep_plots, tensorboard
from distmc.storage.directory import StorageDirectory
from distmc.tuning.sweep_state import SweepState, Trial
from tests.reporting.browser import render_dom

MARKUP = "<script>document.title = 'broken'</script>"


@pytest.fixture
def state():
    rng, trials = np.random.default_rng(0), []
    for number in range(12):
        settings = {"model.dropout": number % 3 / 10, "training.l2": 10 ** rng.uniform(-6, -2)}
        settings |= {"model.tower": [8, 4 * (number % 2 + 1)], "model.noise": number < 6}
        epochs = range(1, 3 if number % 4 else 7)
        history = [
            {"epoch": n, "train_loss_kl": 1 / n, "valid_rmse": 1 + 1 / n - number / 100}
            for n in epochs
        ]
        status = "pruned" if number % 4 else "completed"
        trials.append(Trial(number, settings, status, history, len(history)))
    trials.append(Trial(12, settings, "failed", note=MARKUP))
    return SweepState("deep-mmmf-paper", "rmse", 6, trials)


def test_heatmap_shows_best_trial_per_cell_and_parenthesizes_pruned(state):
    labels = re.findall(r"<!-- (\(?1\.\d{4}\)?) -->", sweep_plots.plot_heatmap(state))
    assert {label for label in labels if "(" not in label} == {"1.1667", "1.1267", "1.0867"}
    assert "(1.3900)" in labels
    for trial in state.trials:
        trial.settings.pop("model.dropout", None)
    assert sweep_plots.plot_heatmap(state) is None


def test_report_renders_before_first_epoch():
    state = SweepState("mccl", "rmse", 8, [Trial(0, {"model.dropout": 0}, "running")])
    assert 'http-equiv="refresh"' in html.render_sweep(state, running=True)


def test_report_is_self_contained_and_renders_in_browser(state, tmp_path):
    (tmp_path / "report.html").write_text(html.render_sweep(state, running=False))
    dom = render_dom(tmp_path / "report.html")
    assert "<title>Sweep of deep-mmmf-paper</title>" in dom
    assert dom.count("<svg") == 3
    assert re.search(r'class="best">\s*<td>8</td>', dom)
    assert "&lt;script&gt;" in dom


def test_tensorboard_reads_each_epoch_once_across_updates_and_restarts(state, tmp_path):
    directory, trial = StorageDirectory(tmp_path / "logs"), state.trials[4]
    full_history, trial.history = trial.history, trial.history[:2]
    tensorboard.TensorBoardWriter(directory).write_new_epochs(state)
    trial.history = full_history
    for _ in range(2):
        tensorboard.TensorBoardWriter(directory).write_new_epochs(state)
    events = EventAccumulator(f"{directory}/trial-004").Reload()
    actual = [(event.step, event.value) for event in events.Scalars("train/loss_kl")]
    assert actual == [(n, pytest.approx(1 / n)) for n in range(1, 7)]
    content = events.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    values = parse_session_start_info_plugin_data(content).hparams
    assert values["model.dropout"].number_value == 0.1
    assert values["model.tower"].string_value == "[8, 4]"

    (tmp_path / "logs/trial-000/user.txt").touch()
    tensorboard.remove_event_files(directory)
    assert [path.name for path in tmp_path.rglob("*")] == ["logs", "trial-000", "user.txt"]
