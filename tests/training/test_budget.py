"""The scaling of the training budget with the data and the workers, and its stopping rules."""

from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

import distmc
from distmc.config import load_config
from distmc.dataset.prepared import PreparedDataset
from distmc.pipeline.prepare import Inputs, prepare_dataset
from distmc.pipeline.run_directory import RunDirectory
from distmc.runtime.progress import Progress
from distmc.storage.directory import StorageDirectory
from distmc.training.budget import find_stop_reason, is_best_epoch, scale_to_workers
from distmc.training.checkpoint import Checkpoint
from distmc.training.step import TrainStep
from tests.support import SMALL, interrupt_at, read_curves, read_run_history, train_small_model

# The first cycle, two epochs of two steps, covers half of an 8-step pass over `few_ratings`.
CYCLES = {"training.epoch_examples": 256, "training.batch_size": 128, "training.min_passes": 1.2}


@pytest.fixture(scope="module")
def data(few_ratings, tmp_path_factory):
    root = StorageDirectory(tmp_path_factory.mktemp("shards"))
    return prepare_dataset(Inputs(few_ratings), load_config("mccl"), root, Progress())


@pytest.fixture
def learning_rates(monkeypatch):
    rates, run_step = [], TrainStep.__call__

    def record_rate(step, batch, learning_rate):
        rates.append(learning_rate)
        run_step(step, batch, learning_rate)

    monkeypatch.setattr(TrainStep, "__call__", record_rate)
    return rates


def scale_settings(data, config, example_count, worker_count):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(PreparedDataset, "count_training_examples", lambda _: example_count)
        return scale_to_workers(data.with_config(config), worker_count)


def count_steps(settings, example_count):
    return settings.epochs * min(example_count, settings.epoch_examples) / settings.batch_size


@given(
    preset=st.sampled_from(["mccl", "deep-mmmf"]),
    overrides=st.sampled_from([{}, {"training.epochs": 3}, {"training.epoch_examples": 50_000}]),
    example_count=st.integers(10, 10**9),
    worker_count=st.integers(1, 64),
)
def test_scaling_preserves_min_steps(data, preset, overrides, example_count, worker_count):
    base = load_config(preset, overrides)
    scaled = scale_settings(data, base, example_count, worker_count)
    expected = min(base.training.min_steps, count_steps(base.training, example_count))
    assert count_steps(scaled.training, example_count) >= expected
    assert scale_settings(data, scaled, example_count, worker_count) == scaled
    if overrides:
        assert scaled.training.epoch_examples == base.training.epoch_examples


@pytest.mark.parametrize("preset", ["mccl", "best"])
def test_more_workers_see_more_of_a_large_dataset_in_as_many_steps(data, preset):
    base = load_config("mccl").training
    scaled = scale_settings(data, load_config(preset), 10**8, 64).members["mccl"].training
    assert scaled.epoch_examples == 64 * base.epoch_examples
    assert scaled.batch_size == 64 * base.batch_size
    assert scaled.learning_rate == 8 * base.learning_rate


def test_explicit_batch_size_is_not_scaled(data):
    for config in (load_config("mccl-paper"), load_config("mccl", {"training.batch_size": 128})):
        assert scale_settings(data, config, 10**8, 4) == config


@pytest.mark.parametrize("preset", ["mccl", "ncf", "deep-mmmf"])
def test_example_count_matches_shards(data, preset):
    data = data.with_config(load_config(preset))
    assert data.count_training_examples() == sum(data.get_shards("train").sizes)


@pytest.mark.parametrize(
    ("overrides", "passes_per_epoch", "cycle_losses", "expected"),
    [
        ({}, 1, [0.9, 0.8], (8, "training.epochs")),
        ({}, 0.2, [0.9, 0.8, 0.7], (24, "training.epochs")),
        ({}, 1e-3, [0.9, 0.89, 0.88, 0.879, 0.5], (120, "training.epochs")),
        ({"training.epochs": 8}, 1e-3, [0.9, 0.8], (8, "training.epochs")),
        ({"training.patience": 2}, 1e-3, [0.9, 1.1], (24, "training.epochs")),
        ({"training.minutes": 0.5}, 1e-3, [0.9, 0.8, 0.7], (30, "training.minutes")),
    ],
    ids=["small_data", "min_passes", "plateau", "explicit_epochs", "anneals", "minutes"],
)
def test_training_stops_at_expected_epoch(overrides, passes_per_epoch, cycle_losses, expected):
    settings, state = load_config("mccl", overrides).training, Checkpoint()
    # In each cycle, the loss falls linearly by about 0.05 to that cycle's entry in `cycle_losses`.
    losses = (
        loss + 0.05 * remaining / (8 << cycle)
        for cycle, loss in enumerate(cycle_losses)
        for remaining in reversed(range(8 << cycle))
    )
    for epoch, loss in enumerate(losses, 1):
        record = {"seconds": 1, "data_passes": epoch * passes_per_epoch, "valid_rmse": loss}
        state.history.append(record)
        state.best_epoch = epoch if is_best_epoch(settings, state.history) else state.best_epoch
        if reason := find_stop_reason(settings, state):
            break
    assert (epoch, reason) == expected


@pytest.mark.parametrize(("best_epoch", "expected"), [(3, 5), (9, 13), (25, 33)])
def test_patience_doubles_with_each_cycle(best_epoch, expected):
    settings = load_config("mccl", {"training.patience": 2}).training
    record = {"seconds": 1, "data_passes": 0, "valid_rmse": 1}
    for epoch, reason in ((expected - 1, None), (expected, "training.patience")):
        state = Checkpoint([record] * epoch, best_epoch=best_epoch)
        assert find_stop_reason(settings, state) == reason


def test_each_cycle_has_a_schedule_and_resumes(few_ratings, learning_rates, tmp_path, capsys):
    train_small_model(few_ratings, "mccl", CYCLES, out=tmp_path / "expected", quiet=False)
    assert "2 epochs cover 50.00% of the training ratings" in capsys.readouterr().err
    assert read_run_history(tmp_path / "expected", "data_passes") == [n / 4 for n in range(1, 7)]
    decay = [0.005 * (1 - (step + 0.5) / n) / 0.95 for n in (4, 8) for step in range(n)]
    assert learning_rates == pytest.approx(decay)
    with interrupt_at(epoch=4):
        train_small_model(few_ratings, "mccl", CYCLES, out=tmp_path / "resumed")
    train_small_model(few_ratings, "mccl", CYCLES, out=tmp_path / "resumed")
    assert read_curves(tmp_path / "resumed") == read_curves(tmp_path / "expected")


def test_blend_members_share_the_time_limit(few_ratings, tmp_path):
    model = train_small_model(few_ratings, "best", minutes=3e-9, out=tmp_path)
    assert [m.training.minutes for m in model.config.members.values()] == pytest.approx([1e-9] * 3)
    assert read_run_history(tmp_path, "epoch") == [1, 1, 1]


def test_only_released_plans_resume_with_another_budget(tmp_path):
    default, fixed = load_config("mccl"), load_config("mccl", {"training.epochs": 8})
    released = default.remove_adaptive_budget()
    for name, config in (("released", released), ("fixed", fixed)):
        with RunDirectory(tmp_path / name, overwrite=False).open_run(config, "key"):
            file = f"{'0' * 16}-epochs-1-steps-0.01234567.safetensors"
            (tmp_path / name / "checkpoints" / file).touch()
    with RunDirectory(tmp_path / "released", overwrite=False).open_run(default, "key") as resumed:
        assert resumed == released
    with (
        pytest.raises(distmc.DistmcError, match=r"training\.min_passes was unset, not 2"),
        RunDirectory(tmp_path / "fixed", overwrite=False).open_run(default, "key"),
    ):
        pass


def test_resume_with_another_time_limit_is_rejected(few_ratings, tmp_path):
    with interrupt_at(epoch=1):
        train_small_model(few_ratings, out=tmp_path)
    with pytest.raises(distmc.DistmcError, match=r"training\.minutes was unset, not 5\.0"):
        train_small_model(few_ratings, minutes=5, out=tmp_path)


def test_time_limit_anneals_and_ends_an_epoch(ratings, learning_rates, tmp_path, monkeypatch):
    """The clock advances by one second per step, and a data pass has 43 steps."""
    monkeypatch.setattr("distmc.training.loop.perf_counter", lambda: len(learning_rates))
    monkeypatch.setattr("distmc.training.checkpoint_manager.monotonic", count(0, 0.25).__next__)
    settings = SMALL["mccl"] | {"training.batch_size": 64}
    distmc.train(ratings, settings=settings, minutes=1, device="cpu", out=tmp_path, quiet=True)
    assert read_run_history(tmp_path, "seconds") == [43, 17]
    assert len(learning_rates) == 60
    assert learning_rates[-20:] == pytest.approx([0.005 * n / 30 for n in range(20, 0, -1)])
    # No shards are stored, so that the time limit includes sampling.
    assert not list(tmp_path.glob("shards/subgraphs-*/*/*"))
