"""A run's output directory: locking, resuming, and the order in which files are replaced."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import filelock

from distmc.config import Config
from distmc.errors import DistmcError
from distmc.evaluation.comparison import COMPARISON_FILE
from distmc.inference.artifact import MODEL_DIRECTORY, ModelArtifact
from distmc.inference.model_files import update_manifest
from distmc.inference.recommender import Recommender
from distmc.pipeline.report import (
    CONFIG_FILE,
    DETAILS_FILE,
    METRICS_FILE,
    REPORT_FILE,
    write_report,
)
from distmc.reporting import tensorboard
from distmc.storage.directory import MANIFEST, StorageDirectory
from distmc.storage.filesystem import Location, wrap_write_errors
from distmc.storage.lease import Lease
from distmc.training.checkpoint import list_checkpoints
from distmc.training.history import HISTORY_FILE, History
from distmc.tuning.sweep_state import SWEEP_STATE_FILE

ARTIFACT_TYPE, PLAN_FILE, LOCK_FILE = "distmc-unfinished-run", "plan.json", ".distmc-lock"
TRIALS_FILE, BEST_CONFIG_FILE, TENSORBOARD_DIR = "trials.csv", "best.yaml", "tensorboard"
# In order of removal: the state file is last, because it marks the others as written by distmc.
SWEEP_FILES = (TRIALS_FILE, BEST_CONFIG_FILE, REPORT_FILE, SWEEP_STATE_FILE)
RUN_FILES = (METRICS_FILE, MODEL_DIRECTORY, MANIFEST, CONFIG_FILE, HISTORY_FILE, DETAILS_FILE)
# The files, other than checkpoints, that a run may write in `checkpoints/`.
STATE_FILES = frozenset({PLAN_FILE, CONFIG_FILE, HISTORY_FILE, *SWEEP_FILES})
SUBDIRECTORIES = ("checkpoints", MODEL_DIRECTORY, "shards", TENSORBOARD_DIR)


class RunResult(NamedTuple):
    """A trained model, with the content of its history.jsonl and details.json."""

    model: Recommender
    history: History
    details: dict[str, Any]


class RunDirectory:
    """The output directory of a run, which counts as finished once it contains metrics.json.

    Until then, the run's plan and state are in `checkpoints/`, and any run that it overwrites stays
    intact. A directory that is not `persistent` gets no early copy of the model and no report.
    """

    def __init__(
        self, uri: Location | StorageDirectory, overwrite: bool, persistent: bool = True
    ) -> None:
        self.directory = StorageDirectory(uri)
        self.checkpoints = self.directory / "checkpoints"
        self._overwrite, self._persistent = overwrite, persistent
        self._lease: Lease | None = None
        self._saved_artifact: ModelArtifact | None = None
        if self.directory.has_entry(COMPARISON_FILE):
            raise DistmcError(f"{self.directory} contains a comparison; choose another --out")
        self._require_no_conflict()

    @property
    def live_directory(self) -> StorageDirectory:
        """The location of config.yaml and history.jsonl while the run is in progress."""
        has_result = any(map(self.directory.has_entry, (METRICS_FILE, MODEL_DIRECTORY)))
        return self.checkpoints if has_result else self.directory

    @contextmanager
    def open_run(
        self,
        base: Config,
        data_key: str,
        scaled: Config | None = None,
        sweep: Mapping[str, Any] | None = None,
    ) -> Iterator[Config]:
        """Lock the directory, and yield the config to train with.

        That is the stored config of a resumed run, or else `scaled`, or else `base`. A run resumes
        only if the settings of `base`, `data_key` and the entries of `sweep` are unchanged. Raises
        `DistmcError` if the directory is locked, or contains another run and `overwrite` is false.
        """
        with ExitStack() as stack:
            conflict = f"another run is training in {self.directory}; choose another --out"
            if self.directory.is_local:
                with wrap_write_errors(self.directory):
                    try:
                        stack.enter_context(filelock.FileLock(f"{self.checkpoints}/{LOCK_FILE}", 0))
                    except filelock.Timeout:
                        raise DistmcError(conflict) from None
            else:
                self._lease = stack.enter_context(Lease(self.checkpoints, conflict))
            self._require_no_conflict()  # another run may have finished while the data was read
            inputs = {"ratings": data_key, "the command": "tune" if sweep else "train"}
            inputs |= sweep or {}
            identity = base.get_result_settings() | inputs
            released = base.remove_adaptive_budget().get_result_settings() | inputs
            if (config := self._load_resumable_config(identity, released)) is None:
                config = scaled or base
                plan = {"identity": identity, "config": config.to_dict()}
                self.checkpoints.write_manifest(ARTIFACT_TYPE, plan, PLAN_FILE)
                self.live_directory.write_bytes(CONFIG_FILE, config.to_yaml().encode())
            for prefix in ("", *(f"{name}/**/" for name in SUBDIRECTORIES)):
                self.directory.remove_temporary_files(prefix)
            yield config.model_copy(update={"recovery": base.recovery, "gpu": base.gpu})
        self.checkpoints.remove_file(LOCK_FILE)
        self.checkpoints.remove_if_empty()

    def save_unevaluated_model(self, artifact: ModelArtifact) -> None:
        """Save `artifact` before its evaluation, unless that would replace a finished run."""
        if self._persistent and not self.directory.has_entry(METRICS_FILE):
            self._require_exclusive_access()
            artifact.save(self.directory / MODEL_DIRECTORY, overwrite=True)
            self._saved_artifact = artifact

    def write_result(
        self, result: RunResult, write_sweep: Callable[[StorageDirectory], None] | None = None
    ) -> None:
        """Write `result` and remove the checkpoints. `write_sweep` replaces the default report."""
        (model, history, details), directory = result, self.directory
        self._require_exclusive_access()
        # The model is written first, so that a failure here leaves the previous run intact.
        if model.artifact is self._saved_artifact:
            update_manifest(directory / MODEL_DIRECTORY, {"metrics": model.metrics})
        else:
            model.save(directory / MODEL_DIRECTORY, overwrite=True)
        directory.remove_file(METRICS_FILE)
        directory.remove_file(REPORT_FILE)
        directory.write_bytes(CONFIG_FILE, model.config.to_yaml().encode())
        history._replace(directory=directory).write_file()
        if directory.has_entry(SWEEP_STATE_FILE):  # left by a previous sweep
            _remove_sweep_files(directory)
        if write_sweep is not None:
            write_sweep(directory)
        directory.write_bytes(DETAILS_FILE, json.dumps(details).encode())
        directory.write_bytes(METRICS_FILE, json.dumps(model.metrics, indent=1).encode())
        self._remove_checkpoints()  # `live_directory` is now `checkpoints`
        for name in (CONFIG_FILE, HISTORY_FILE, PLAN_FILE):
            self.checkpoints.remove_file(name)
        if write_sweep is None and self._persistent:
            write_report(directory)

    def _require_exclusive_access(self) -> None:
        if self._lease:  # a lease can expire while the object store is unreachable
            self._lease.require_ownership()
        self._require_no_conflict()

    def _require_no_conflict(self) -> None:
        """Raise `DistmcError` if this run would replace a user's files or another run.

        `overwrite` allows that, except for a user's files in `checkpoints/`.
        """
        directory, checkpoints = self.directory, self.checkpoints
        existing = [name for name in RUN_FILES + SWEEP_FILES if directory.has_entry(name)]
        # Only distmc uses these checkpoint names, so they identify a run whose plan is corrupt.
        plan = checkpoints.read_manifest(ARTIFACT_TYPE, PLAN_FILE)
        has_state = plan or list_checkpoints(checkpoints)
        if not has_state and (foreign := STATE_FILES.intersection(checkpoints.list_names())):
            raise DistmcError(
                f"{checkpoints / min(foreign)} is not from a distmc run, and would be "
                "replaced; move it, or choose another --out"
            )
        is_unfinished = METRICS_FILE not in existing and has_state
        if existing and not is_unfinished and not self._overwrite:
            name = "a finished run" if METRICS_FILE in existing else existing[0]
            raise DistmcError(f"{directory} contains {name}; change --out, or add --overwrite")

    def _load_resumable_config(self, identity: dict, released: dict) -> Config | None:
        """Return the config of an unfinished run with this `identity`, or None if there is none.

        `released` is the identity that version 0.1.0 gave the same command.
        """
        checkpoints = self.checkpoints
        if (plan := checkpoints.read_manifest(ARTIFACT_TYPE, PLAN_FILE)) is None:
            return None
        if not (list_checkpoints(checkpoints) or checkpoints.has_entry(SWEEP_STATE_FILE)):
            return None
        if (previous := plan["identity"]) in (identity, released):
            return Config.model_validate(plan["config"])
        if self._overwrite:
            self._remove_checkpoints()
            return None
        changes = [
            f"{name} was {previous.get(name, 'unset')}, not {identity.get(name, 'unset')}"
            for name in identity | previous
            if name != "ratings" and previous.get(name) != identity.get(name)
        ]
        raise DistmcError(
            f"{self.directory} contains an unfinished run, in which "
            f"{'; '.join(changes) or 'the ratings were different'}. "
            "Repeat its command to resume it, choose another --out, or add --overwrite"
        )

    def _remove_checkpoints(self) -> None:
        """Remove the checkpoints, and the state and live files of an unfinished sweep."""
        for file in list_checkpoints(self.checkpoints):
            self.checkpoints.remove_file(file.name)
        if self.checkpoints.has_entry(SWEEP_STATE_FILE):
            _remove_sweep_files(self.live_directory)
            self.checkpoints.remove_file(SWEEP_STATE_FILE)


def _remove_sweep_files(directory: StorageDirectory) -> None:
    tensorboard.remove_event_files(directory / TENSORBOARD_DIR)
    for name in SWEEP_FILES:
        directory.remove_file(name)
