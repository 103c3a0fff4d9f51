"""`distmc compare`: trains each combination of data set, config and seed as a Ray task."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from itertools import product

from distmc.config import Config
from distmc.dataset.prepared import PreparedDataset
from distmc.distributed.cluster import connect
from distmc.errors import DistmcError
from distmc.evaluation.comparison import COMPARISON_FILE, Comparison, Result
from distmc.io.sources import Data
from distmc.pipeline.launcher import InProcessLauncher, create_cluster_executor
from distmc.pipeline.prepare import Inputs, prepare_dataset
from distmc.pipeline.report import DETAILS_FILE, METRICS_FILE, write_report
from distmc.pipeline.run_directory import RunDirectory
from distmc.pipeline.train import TrainingPipeline
from distmc.runtime.device import select_device
from distmc.runtime.progress import Progress
from distmc.runtime.signals import InterruptHandler
from distmc.storage.directory import MANIFEST, StorageDirectory
from distmc.training.history import HISTORY_FILE, read_history

ARTIFACT_TYPE, MARKER_FILE = "distmc-compared-run", "compared.json"


@dataclass(frozen=True)
class ComparisonRun:
    """One combination of data set, config and seed, and its run directory."""

    labels: tuple[str, str, int]  # data set, config, seed
    data: PreparedDataset
    directory: StorageDirectory

    def is_finished(self, overwrite: bool) -> bool:
        """Return whether `directory` contains a finished run with the same data and settings.

        Raises `DistmcError` if its data or settings differ and `overwrite` is false.
        """
        marker = self.directory.read_manifest(ARTIFACT_TYPE, MARKER_FILE)
        if marker is None or not self.directory.has_entry(METRICS_FILE):
            return False
        released = self.data.with_config(self.data.config.remove_adaptive_budget())
        is_same = marker["key"] in (self.data.key, released.key)
        if not is_same and not overwrite:
            raise DistmcError(
                f"{self.directory} contains a run with different ratings or settings; "
                "choose another --out, or add --overwrite"
            )
        return is_same

    def train_model(self, device: str) -> str | None:
        """Train and evaluate on `device`. Return the error message, or None on success.

        A `DistmcError` is not propagated, so that the other runs continue.
        """
        launcher = InProcessLauncher(select_device(device))
        try:
            run = RunDirectory(self.directory, overwrite=True)
            with run.open_run(self.data.config, self.data.ratings.key) as config:
                pipeline = TrainingPipeline(run, launcher, InterruptHandler(), Progress())
                result = pipeline.fit_and_evaluate(self.data.with_config(config), None, device)
                self.directory.remove_file(MARKER_FILE)
                run.write_result(result)
            self.directory.write_manifest(ARTIFACT_TYPE, {"key": self.data.key}, MARKER_FILE)
        except DistmcError as error:
            return str(error)
        return None

    def read_result(self) -> Result:
        """Return the test metrics, training time and error sums stored in `directory`."""
        metrics = json.loads(self.directory.read_bytes(METRICS_FILE))
        details = json.loads(self.directory.read_bytes(DETAILS_FILE))
        values = {
            prefix + name: value
            for split, prefix in (("test", ""), ("new_users", "new_users_"))
            for name, value in metrics.get(split, {}).items()
            if name != "ece"
        }
        values["seconds"] = sum(epoch["seconds"] for epoch in read_history(self.directory))
        return Result(*self.labels, values, details["sums"])


@dataclass(frozen=True)
class ComparisonPipeline:
    """The runs of `configs` on `datasets`, both keyed by label, in the directory `output`."""

    datasets: Mapping[str, Data]
    configs: Mapping[str, Config]
    seed_count: int
    output: StorageDirectory
    progress: Progress

    def compare_configs(self, metric: str, device: str, overwrite: bool) -> Comparison:
        """Train the unfinished runs, write comparison.json and the report, and return the result.

        The arguments and exceptions are as in `distmc.compare`.
        """
        self._validate_arguments()
        with InterruptHandler():
            runs = list(self._prepare_runs())
            if not overwrite:
                self._require_previous_runs(runs)
            if pending := [run for run in runs if not run.is_finished(overwrite)]:
                self.progress.log_message(f"Training {len(pending)} of {len(runs)} runs")
                _train_runs(pending, device, self.progress)
        comparison = Comparison(metric, [run.read_result() for run in runs])
        self.output.write_bytes(COMPARISON_FILE, json.dumps(asdict(comparison)).encode())
        write_report(self.output)
        return comparison

    def _validate_arguments(self) -> None:
        first, *rest = self.configs.values()
        if self.seed_count < 1 or not first.data.test:
            raise DistmcError("a comparison requires --seeds of at least 1 and data.test above 0")
        if any((config.data, config.seed) != (first.data, first.seed) for config in rest):
            raise DistmcError("all configs must have equal `data` and `seed` settings")
        if any(map(self.output.has_entry, (METRICS_FILE, MANIFEST, HISTORY_FILE))):
            raise DistmcError(f"{self.output} contains a run; choose another --out")

    def _require_previous_runs(self, runs: list[ComparisonRun]) -> None:
        """Raise `DistmcError` if the comparison in `output` has a result that is not in `runs`."""
        if self.output.has_entry(COMPARISON_FILE):
            previous = {result[:3] for result in Comparison.load(self.output).results}
            if missing := previous - {run.labels for run in runs}:
                raise DistmcError(
                    "{} contains a comparison with {}, {}, seed {}, which is not requested; choose "
                    "another --out, or add --overwrite".format(self.output, *min(missing))
                )

    def _prepare_runs(self) -> Iterator[ComparisonRun]:
        first, shards = next(iter(self.configs.values())).seed, self.output / "shards"
        for name, seed in product(self.datasets, range(first, first + self.seed_count)):
            inputs = Inputs(self.datasets[name])
            prepared: dict[bool, PreparedDataset] = {}  # by `uses_text`; the splits are equal
            for label, base in self.configs.items():
                config, uses_text = base.model_copy(update={"seed": seed}), base.model.uses_text
                if uses_text not in prepared:
                    prepared[uses_text] = prepare_dataset(inputs, config, shards, self.progress)
                data = prepared[uses_text].with_config(config)
                directory = self.output / "runs" / name / label / f"seed-{seed}"
                yield ComparisonRun((name, label, seed), data, directory)


def _train_runs(runs: list[ComparisonRun], device: str, progress: Progress) -> None:
    with connect():
        from distmc.distributed import nodes

        data, failures = runs[0].data, []
        nodes.require_shared_directory(data.ratings.directory, MANIFEST, "--out")
        recovery = data.config.recovery
        executor, device = create_cluster_executor(recovery, device, progress, has_timeout=False)
        train = partial(ComparisonRun.train_model, device=device)
        for count, (run, error) in enumerate(zip(runs, executor(train, runs), strict=True), 1):
            label = "{}, {}, seed {}".format(*run.labels)
            progress.log_message(f"{count}/{len(runs)}  {label}: {error or 'done'}")
            failures += [f"{label}: {error}"] if error else []
    if failures:
        raise DistmcError(f"{len(failures)} runs failed; a retry reuses the others. {failures[0]}")
