"""Makes a saved model available to the Ray tasks of a batch inference job."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from distmc.errors import DistmcError
from distmc.inference.artifact import MODEL_DIRECTORY, ModelArtifact
from distmc.inference.engine import Engine
from distmc.inference.model_files import WEIGHTS, ModelFiles, read_manifest
from distmc.inference.recommender import Recommender
from distmc.runtime.device import select_device
from distmc.runtime.progress import Progress
from distmc.storage.directory import StorageDirectory
from distmc.storage.filesystem import Location


class SharedModel:
    """The model in `uri`, loaded in this process. The arguments are as in `Recommender.load`."""

    def __init__(self, uri: Location, device: torch.device, allow_code: bool) -> None:
        directory = StorageDirectory(uri)
        self._uri = directory.path if directory.is_local else uri  # tasks have another cwd
        # Read before the model, so that tasks also detect a replacement during the load.
        self._directory, self._files = _find_model_files(uri)
        model = Recommender.load(uri, device, allow_code)
        self._artifact, self.engine, self._allow_code = model.artifact, model.engine, allow_code

    def create_loader(
        self, engine: Engine, device: str, progress: Progress
    ) -> Callable[[], Engine]:
        """Return a picklable function that recreates `engine`, which may have a history, in a task.

        Tasks read the saved model if they can. A graph with a history is sent through Ray's object
        store, as one copy per node; if tasks added the history, each process would hold a copy.
        """
        from distmc.distributed import nodes

        if engine is self.engine and self._files:
            if nodes.is_shared_directory(self._directory, self._files[WEIGHTS].name):
                return partial(_load_engine, self._uri, self._files, self._allow_code, device)
            progress.log_message(f"Sending the model to the nodes, which cannot access {self._uri}")
        artifact = replace(
            self._artifact, context=engine.context, users=engine.users, items=engine.items
        )
        return partial(_build_engine, artifact, device)


def _find_model_files(uri: Location) -> tuple[StorageDirectory, ModelFiles]:
    """Return the directory that `ModelArtifact.load` reads, and its model's files, if any."""
    for directory in (StorageDirectory(uri) / MODEL_DIRECTORY, StorageDirectory(uri)):
        if manifest := read_manifest(directory):
            return directory, manifest[1]
    return directory, {}


def _load_engine(uri: Location, files: ModelFiles, allow_code: bool, device: str) -> Engine:
    engine = Recommender.load(uri, select_device(device), allow_code).engine
    if _find_model_files(uri)[1] != files:
        raise DistmcError(f"the model in {uri} was replaced during the job; repeat the command")
    return engine


def _build_engine(artifact: ModelArtifact, device: str) -> Engine:
    return Recommender.from_artifact(artifact, select_device(device)).engine
