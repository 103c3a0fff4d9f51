"""The Python interface of a trained model, which takes and returns data frames of raw ids."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import date
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from distmc.config import Config
from distmc.config.schema import CANDIDATE_COUNT
from distmc.errors import DistmcError
from distmc.inference import conversion
from distmc.inference.artifact import ModelArtifact
from distmc.inference.conversion import parse_timestamp
from distmc.inference.engine import Engine, load_scorer, require_count
from distmc.inference.explain import compute_effects
from distmc.inference.request_reader import RequestReader, to_pair_table
from distmc.io import dataframes
from distmc.io.sources import Data, is_location
from distmc.models.blend import get_member_weights
from distmc.models.factorization.scorer import CHUNK_SIZE
from distmc.ops.precision import use_inference_mode
from distmc.runtime.process import keep_freed_memory
from distmc.storage.directory import StorageDirectory
from distmc.storage.filesystem import Location

Frame = Any  # a pandas, Polars or Arrow table
Id = str | int
Time = float | str | date
ReadOption = str | int | None


def _emit_warnings(messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn(message, stacklevel=3)


class Embeddings(NamedTuple):
    """User and item vectors for an inner-product index.

    The inner products of a user's vector with the item vectors rank the items as the model does,
    except that the model also shrinks the predictions of items with high variance.
    """

    user_ids: np.ndarray
    user_vectors: np.ndarray  # float32, one row per id
    item_ids: np.ndarray
    item_vectors: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class Recommender:
    """A trained model, as returned by `distmc.train` and `distmc.load`.

    A `Data` argument is a data frame, or a file, glob, directory or URL. `**read_options` (`user`,
    `item`, `rating`, `time`, `unrated`, `dates`, `encoding`, `sheet`) override how it is read.

    Results use the data frame library of the input, or else that of the training data, or else
    Arrow. Ids keep the type that they have in the input.
    """

    artifact: ModelArtifact
    engine: Engine
    device: torch.device

    @classmethod
    def from_artifact(cls, artifact: ModelArtifact, device: torch.device) -> "Recommender":
        """Build the scorer of `artifact` on `device`, and return the model."""
        scorer = load_scorer(artifact.config, artifact.weights, artifact.context, device)
        columns = artifact.origin.columns
        engine = Engine(artifact.config, scorer, artifact.users, artifact.items, columns)
        return cls(artifact, engine, device)

    @classmethod
    def load(cls, uri: Location, device: torch.device, allow_code: bool = False) -> "Recommender":
        """Load the model in `uri` onto `device`. See `distmc.load` for `allow_code` and errors."""
        (artifact := ModelArtifact.load(uri)).require_trust(uri, allow_code)
        return cls.from_artifact(artifact, device)

    def __repr__(self) -> str:
        name, engine = self.config.model.name, self.engine
        return f"<Recommender: {name}, {len(engine.users):,} users, {len(engine.items):,} items>"

    @property
    def config(self) -> Config:
        return self.artifact.config

    @property
    def metrics(self) -> dict[str, Any]:
        """The evaluation metrics, as in the run's metrics.json."""
        return self.artifact.metrics

    def predict(
        self,
        pairs: Data,
        *,
        history: Data | None = None,
        chances: bool = False,
        **read_options: ReadOption,
    ) -> Frame:
        """Predict the rating of each user-item pair.

        Args:
            pairs: Rows of user, item and, optionally, request time.
            history: Ratings made since training, which apply to this call only.
            chances: Add a `chance_LEVEL` column with the probability of each rating level.
            **read_options: Column names and parsing options.

        Returns:
            One row per pair, in input order: `user, item, prediction, level, score, known` and,
            for a probabilistic model, `std`.

        Raises:
            DistmcError: If an input is invalid, or `chances` is set for a non-probabilistic model.
        """
        data = pairs if is_location(pairs) else to_pair_table(pairs)
        schema = self.engine.get_prediction_schema(chances)
        with RequestReader(self.engine, read_options) as reader:
            reader.add_history(history)
            columns = reader.read_pairs(data)
            _emit_warnings(reader.check_pair_times())
            batches = reader.engine.predict(reader.iterate_pairs(), schema)
            table = pa.Table.from_batches(batches, schema)
        if is_location(pairs):
            return self._convert_result(table)
        for index, role in enumerate(("user", "item")):
            table = table.set_column(index, role, conversion.get_nested_column(data, columns[role]))
        library = dataframes.get_library(pairs)
        frame = conversion.convert_table(table, library or self.artifact.origin.library)
        if library == "pandas":  # restore the index and extension types, which Arrow drops
            frame = frame.set_axis(pairs.index)
            names = {role: columns[role] for role in ("user", "item") if columns[role] in pairs}
            return frame.assign(**{role: pairs[name].array for role, name in names.items()})
        return frame

    @keep_freed_memory()
    def recommend(
        self,
        users: Data | None = None,
        top: int = 10,
        *,
        history: Data | None = None,
        at: Time | None = None,
        allow: Data | None = None,
        block: Data | None = None,
        candidates: int = CANDIDATE_COUNT,
        **read_options: ReadOption,
    ) -> Frame:
        """Recommend the highest-scoring items that each user has not rated.

        `users`, `allow` and `block` each take one id, a list of ids, or a data frame or `Path` with
        an id column. A string is always an id. Unknown items in the lists cause a UserWarning.

        Args:
            users: The users to recommend for. Defaults to all users.
            top: The number of items per user.
            history: Ratings made since training, which apply to this call only.
            at: The request time: epoch time, a date, an ISO 8601 string or a year.
            allow: Recommend only these items.
            block: Never recommend these items.
            candidates: The number of candidates to rank beyond `top`, if retrieval is not exact.
            **read_options: Column names and parsing options.

        Returns:
            Rows of `user, rank, item, score, prediction`, and `known` if `users` is given.

        Raises:
            DistmcError: If an input is invalid, or `at` precedes the first rating.
        """
        with RequestReader(self.engine, read_options) as reader:
            reader.add_history(history)
            engine, user_ids = reader.engine, reader.read_ids(users, "user")
            lists = reader.read_ids(allow, "item"), reader.read_ids(block, "item")
        options = engine.build_options(top, parse_timestamp(at), *lists, candidates)
        _emit_warnings(engine.check_item_lists(*lists))
        table = pa.Table.from_batches(list(engine.recommend(user_ids, options)))
        table = table.drop_columns(["row"] if users is not None else ["row", "known"])
        library = dataframes.get_library(users)
        return self._convert_result(table, library, reader.id_types.get("user"))

    def with_history(
        self, history: Data | None, *, alone: bool = False, **read_options: ReadOption
    ) -> "Recommender":
        """Add ratings to the model's graph without retraining.

        Args:
            history: Ratings of new or known users. They replace the ratings of the same pairs.
            alone: Replace the graph with `history`, which may be another dataset (MCCL and IGMC).
            **read_options: Column names and parsing options.

        Returns:
            A copy of the model with the updated graph. `self` is not modified.

        Raises:
            DistmcError: If a rating is far outside the model's scale, or `alone` is set with an
                empty history or an unsupported model.
        """
        with RequestReader(self.engine, read_options) as reader:
            reader.add_history(history, alone)
            return replace(self, engine=reader.engine)

    def explain(self, user: Id, item: Id, top: int = 10, *, at: Time | None = None) -> Frame:
        """Find the ratings of `user` and of `item` that affect their prediction most.

        Args:
            user: The raw user id.
            item: The raw item id.
            top: The maximum number of ratings to return.
            at: The request time, as in `recommend`.

        Returns:
            Rows of `user, item, rating, effect`, by descending absolute effect. The effect is the
            prediction minus the prediction with that rating set to the level nearest the mean.

        Raises:
            DistmcError: If the model does not use subgraphs, or `user` or `item` is unknown.
        """
        configs = [c for c in self.config.members.values() if "subgraphs" in c.model.input_type]
        if not configs:
            raise DistmcError(f"explain requires a subgraph model, not {self.config.model.name}")
        require_count("top", top, 1)
        engine, time = self.engine, self.engine.resolve_time(parse_timestamp(at))
        user_index = engine.get_index("user", dataframes.format_id(user))
        item_index = engine.get_index("item", dataframes.format_id(item))
        table = compute_effects(engine.scorer, configs[0], user_index, item_index, time)[:top]
        for index, (role, ids) in enumerate((("user", engine.users), ("item", engine.items))):
            table = table.set_column(index, role, ids.decode_ids(table[role].combine_chunks()))
        return self._convert_result(table)

    @use_inference_mode()
    def embeddings(self) -> Embeddings:
        """Return the vectors of the known users and items.

        Raises:
            DistmcError: If the model is not deep-mmmf, deep-mmmf-paper or bpmf.
        """
        if (factors := self.engine.scorer.get_factors()) is None:
            raise DistmcError(
                f"{self.config.model.name} has no embeddings; deep-mmmf, deep-mmmf-paper and "
                "bpmf do, also as the `member` of a blend"
            )
        engine, origin = self.engine, self.artifact.origin
        users = np.flatnonzero(engine.is_known(0, np.arange(len(engine.users))))
        items = np.arange(engine.context.training_extent.item_count)
        chunks = np.array_split(users, 1 + len(users) // CHUNK_SIZE)
        vectors = [factors.get_user_factors(c, np.full(len(c), np.nan)).vector_UD for c in chunks]
        return Embeddings(
            np.array(conversion.cast_ids(engine.users.decode_ids(users), origin.user)),
            torch.cat(vectors).cpu().numpy(),
            np.array(conversion.cast_ids(engine.items.decode_ids(items), origin.item)),
            factors.get_item_factors(items).vector_ID.cpu().numpy(),
        )

    def member(self, name: str) -> "Recommender":
        """Return the member `name` of a blend as a standalone model.

        Raises:
            DistmcError: If the model has no such member.
        """
        if name not in (members := self.metrics.get("members", {})):
            raise DistmcError(f"this model has no member {name!r}; it has {list(members)}")
        config, weights = self.config.members[name], get_member_weights(self.artifact.weights, name)
        artifact = replace(self.artifact, config=config, weights=weights, metrics=members[name])
        engine = replace(self.engine, config=config, scorer=self.engine.scorer.get_member(name))
        return replace(self, artifact=artifact, engine=engine)

    def save(self, uri: Location | StorageDirectory, *, overwrite: bool = False) -> None:
        """Write the model as a self-contained directory of safetensors, Arrow and JSON files.

        Args:
            uri: The destination directory: a path or an fsspec URL.
            overwrite: Atomically replace an existing model in `uri`.

        Raises:
            DistmcError: If the model has a history, `uri` is a run directory, or `uri` contains a
                model and `overwrite` is false.
        """
        if self.engine.context is not self.artifact.context:
            raise DistmcError("cannot save a model with a history; warm-start on it with --from")
        self.artifact.save(uri, overwrite)

    def _convert_result(
        self, table: pa.Table, library: str | None = None, user_type: str | None = None
    ) -> Frame:
        """Convert `table` to a data frame of `library`, with user ids of `user_type`.

        Both default to those of the training data, whose type the item ids always have.
        """
        origin = self.artifact.origin
        for role, dtype in (("user", user_type or origin.user), ("item", origin.item)):
            index = table.schema.get_field_index(role)
            table = table.set_column(index, role, conversion.cast_ids(table[role], dtype))
        return conversion.convert_table(table, library or origin.library)
