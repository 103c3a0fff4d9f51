"""Writes a sweep's curves and settings as TensorBoard event files, in a directory per trial.

Object stores cannot append, so each update is a new file, named after its last epoch.
"""

import re
import time

from distmc.storage.directory import StorageDirectory
from distmc.tuning.sweep_state import SweepState, Trial, format_value

_EVENT_FILE = re.compile(r"events\.out\.tfevents\.(\d{6})\.distmc")


class TensorBoardWriter:
    """Writes event files incrementally, in one subdirectory of `directory` per trial."""

    def __init__(self, directory: StorageDirectory) -> None:
        self._directory = directory
        self._epoch_counts: dict[int, int] = {}  # epochs written, by trial number

    def write_new_epochs(self, state: SweepState) -> None:
        """Write the epochs of `state.trials` that no event file contains.

        Event files from before a restart are taken into account.
        """
        for trial in state.trials:
            directory = self._directory / f"trial-{trial.number:03d}"
            if trial.number not in self._epoch_counts:
                matches = filter(None, map(_EVENT_FILE.fullmatch, directory.list_names()))
                self._epoch_counts[trial.number] = max((int(m[1]) for m in matches), default=0)
            if (written_count := self._epoch_counts[trial.number]) < len(trial.history):
                _write_event_file(directory, trial, written_count)
                self._epoch_counts[trial.number] = len(trial.history)


def remove_event_files(root: StorageDirectory) -> None:
    """Remove the files of `TensorBoardWriter` under `root`, and any directory left empty."""
    for directory in (root / n for n in root.list_names() if re.fullmatch(r"trial-\d+", n)):
        for name in filter(_EVENT_FILE.fullmatch, directory.list_names()):
            directory.remove_file(name)
        directory.remove_if_empty()
    root.remove_if_empty()


def _write_event_file(directory: StorageDirectory, trial: Trial, written_count: int) -> None:
    from tensorboardX import summary
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import RecordWriter

    now, events = time.time(), []
    if not written_count:
        settings = trial.settings.items()
        values = {k: format_value(v) if isinstance(v, list) else v for k, v in settings}
        tags = [_format_tag(name) for name in trial.history[0] if name.startswith("valid_")]
        events += [Event(wall_time=now, summary=s) for s in summary.hparams(values, tags)[:2]]
    for record in trial.history[written_count:]:
        scalars = (summary.scalar(_format_tag(k), v) for k, v in record.items() if k != "epoch")
        events += [Event(wall_time=now, step=record["epoch"], summary=s) for s in scalars]
    with directory.write_atomically(f"events.out.tfevents.{len(trial.history):06d}.distmc") as path:
        writer = RecordWriter(str(path))
        for event in [Event(wall_time=now, file_version="brain.Event:2"), *events]:
            writer.write(event.SerializeToString())
        writer.close()


def _format_tag(name: str) -> str:
    return re.sub("^(train|valid)_", r"\1/", name)
