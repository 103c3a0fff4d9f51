"""Updates a sweep's files and terminal table in background threads, so that no trial blocks."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from time import thread_time
from typing import Self

from distmc.pipeline.run_directory import REPORT_FILE, TENSORBOARD_DIR, TRIALS_FILE, RunDirectory
from distmc.reporting import html
from distmc.reporting.tensorboard import TensorBoardWriter
from distmc.runtime.progress import Progress
from distmc.storage.directory import StorageDirectory
from distmc.training.checkpoint import list_checkpoints
from distmc.tuning.sweep_state import SweepState

SAVE_INTERVAL_SECONDS, REPORT_INTERVAL_SECONDS = 0.5, 10
IDLE_RATIO = 20  # minimum wait per second of CPU time, since rendering competes with the trials
MAX_TABLE_ROWS = 12

KeyFunction = Callable[[int], str]  # maps a trial number to the key of its checkpoints


class SweepWriter:
    """Saves `state` and writes reports periodically while its context is open."""

    def __init__(
        self, state: SweepState, run: RunDirectory, get_key: KeyFunction, progress: Progress
    ) -> None:
        self._state, self._run, self._get_key, self._progress = state, run, get_key, progress
        self._live_directory, self._stop_event = run.live_directory, threading.Event()
        self._tensorboard = TensorBoardWriter(self._live_directory / TENSORBOARD_DIR)
        self._saved_state = replace(state, trials=[])

    def __enter__(self) -> Self:
        pool = ThreadPoolExecutor(2)
        self._futures = [
            pool.submit(self._call_periodically, self._save_state, SAVE_INTERVAL_SECONDS),
            pool.submit(self._call_periodically, self._update_reports, REPORT_INTERVAL_SECONDS),
        ]
        pool.shutdown(wait=False)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._stop_event.set()
        if error_type is None:
            for future in self._futures:
                future.result()
            self._save_state(force=True)
            if self._state.best_trial is None or not all(t.is_finished for t in self._state.trials):
                self._update_reports(running=False)  # `write_final_files` may never be called
        self._progress.show_table("", [])

    def has_failed(self) -> bool:
        return any(future.done() for future in self._futures)

    def write_final_files(self, directory: StorageDirectory) -> None:
        state = self._state.copy_started_trials()
        state.save(directory)
        writer = TensorBoardWriter(directory / TENSORBOARD_DIR)
        _write_reports(directory, writer, state, running=False)

    def _call_periodically(self, function: Callable[[], None], interval_seconds: float) -> None:
        cpu_seconds = 0.0
        while not self._stop_event.wait(max(interval_seconds, IDLE_RATIO * cpu_seconds)):
            start = thread_time()
            function()
            cpu_seconds = thread_time() - start

    def _update_reports(self, running: bool = True) -> None:
        if (state := self._state.copy_started_trials()).trials:
            _write_reports(self._live_directory, self._tensorboard, state, running)

    def _save_state(self, force: bool = False) -> None:
        checkpoints, state = self._run.checkpoints, self._state.take_snapshot()
        self._progress.show_table(state.format_summary(), state.build_leaderboard(MAX_TABLE_ROWS))
        is_recent = state.seconds - self._saved_state.seconds < REPORT_INTERVAL_SECONDS
        if state.trials == self._saved_state.trials and is_recent and not force:
            return
        state.save(checkpoints)
        self._saved_state = state
        # Remove a trial's checkpoints only after the saved state shows that it cannot be the best.
        best, finished = state.best_trial, (t for t in state.trials if t.is_finished)
        obsolete_keys = {self._get_key(t.number) for t in finished if t is not best and t.history}
        for file in list_checkpoints(checkpoints):
            if file.stem.partition("-")[0] in obsolete_keys:
                checkpoints.remove_file(file.name)


def _write_reports(
    directory: StorageDirectory, writer: TensorBoardWriter, state: SweepState, running: bool
) -> None:
    directory.write_bytes(TRIALS_FILE, state.to_csv().encode())
    writer.write_new_epochs(state)
    directory.write_bytes(REPORT_FILE, html.render_sweep(state, running).encode())
