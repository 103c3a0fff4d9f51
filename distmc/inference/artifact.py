"""The saved form of a model. Loading it executes no code and does not import torch."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors.numpy

from distmc.config import Config
from distmc.data.rating_scale import RatingScale
from distmc.data.vocabulary import Vocabulary
from distmc.errors import CorruptFileError, DistmcError
from distmc.graph.csr import Extent
from distmc.graph.tables import from_tables, to_tables
from distmc.inference.conversion import DataOrigin
from distmc.inference.model_files import WEIGHTS, ModelFile, publish_model, read_manifest
from distmc.models.biases import Biases
from distmc.models.context import InferenceContext
from distmc.storage.directory import MANIFEST, StorageDirectory
from distmc.storage.filesystem import Location

MODEL_DIRECTORY = "model"  # subdirectory of a run directory


@dataclass(frozen=True)
class ModelArtifact:
    """The inputs of inference: config, weights, rating graph and id vocabularies."""

    config: Config
    weights: dict[str, np.ndarray]
    context: InferenceContext
    users: Vocabulary
    items: Vocabulary
    origin: DataOrigin
    metrics: dict[str, Any]  # the content of the run's metrics.json

    @property
    def held_out(self) -> pa.Table:
        """The encoded pairs that are in the graph but were not trained on."""
        assert self.context.held_out is not None
        return self.context.held_out

    def save(self, uri: Location | StorageDirectory, overwrite: bool) -> None:
        """Write the model to `uri` atomically. An existing model requires `overwrite`."""
        directory, context = StorageDirectory(uri), self.context
        if directory.has_entry(MODEL_DIRECTORY):
            raise DistmcError(f"{uri} contains {MODEL_DIRECTORY}/, which `load` would read instead")
        if not overwrite and directory.has_entry(MANIFEST):
            raise DistmcError(f"{uri} already contains a model; overwrite=True replaces it")
        biases = {"biases.user": context.biases.user, "biases.item": context.biases.item}
        tables = to_tables(context.graph) | {
            "users": pa.table({"id": self.users.raw_ids}),
            "items": pa.table({"id": self.items.raw_ids}),
            "held_out": self.held_out,
        }
        fields = {
            "config": self.config.to_dict(),
            "scale": asdict(context.scale),
            "mean": context.biases.mean,
            "trained": context.training_extent,
            "origin": self.origin._asdict(),
            "metrics": self.metrics,
        }
        publish_model(directory, fields, safetensors.numpy.save(self.weights | biases), tables)

    @classmethod
    def load(cls, uri: Location) -> "ModelArtifact":
        """Load from the run or model directory `uri`; raise DistmcError if it has no model."""
        for directory in (StorageDirectory(uri) / MODEL_DIRECTORY, StorageDirectory(uri)):
            while (manifest := read_manifest(directory)) is not None:
                try:
                    return cls._read_files(directory, *manifest)
                except CorruptFileError:
                    if read_manifest(directory) == manifest:  # else retry: a save replaced it
                        raise
        raise DistmcError(f"{uri} contains no finished model")

    @classmethod
    def _read_files(
        cls, directory: StorageDirectory, fields: dict[str, Any], files: dict[str, ModelFile]
    ) -> "ModelArtifact":
        config = Config.model_validate(fields["config"])
        scale = RatingScale.from_dict(fields["scale"])
        tables = {key: directory.load_table(*file) for key, file in files.items() if key != WEIGHTS}
        graph = from_tables(tables, scale, directory)
        try:
            weights = safetensors.numpy.load(directory.read_bytes(*files[WEIGHTS]))
            biases = [weights.pop(f"biases.{name}") for name in ("user", "item")]
        except (KeyError, safetensors.SafetensorError) as error:
            path = directory / files[WEIGHTS].name
            raise DistmcError(f"{path} is not a valid weights file: {error}") from None
        extent = Extent(*fields["trained"])
        bias_model = Biases(scale, fields["mean"], *biases)
        context = InferenceContext(graph, bias_model, extent, held_out=tables["held_out"])
        users = Vocabulary(tables["users"]["id"], (0, extent.user_count))
        items = Vocabulary(tables["items"]["id"], (0, extent.item_count))
        origin = DataOrigin(**fields["origin"])
        return cls(config, weights, context, users, items, origin, fields["metrics"])

    def require_trust(self, uri: Location, allow_code: bool) -> None:
        """Raise DistmcError if the model requires a custom module and `allow_code` is false."""
        if (modules := self.config.modules) and not allow_code:
            raise DistmcError(
                f"{uri} requires {', '.join(modules)}, and importing it executes its code; "
                "if you trust it, add --allow-code (allow_code=True in Python)"
            )
