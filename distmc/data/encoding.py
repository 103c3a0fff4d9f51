"""Stored ratings whose ids are encoded as integer indices."""

from dataclasses import asdict, dataclass, field
from typing import Any, Self

import pyarrow as pa

from distmc.data.rating_scale import RatingScale
from distmc.storage.directory import StorageDirectory
from distmc.storage.exchange import Exchange
from distmc.storage.parts import MultipartTable, Part, verify_parts

ARTIFACT_TYPE = "distmc-ratings"
FORMAT_VERSIONS = (5, 6)
UNKNOWN = -1  # the index of an out-of-vocabulary id


@dataclass(frozen=True)
class EncodedRatings:
    """The splits `train`, `valid` and `test`, as shuffled rows of `user, item, rating, time`.

    Ids with training ratings have the indices below `users` and `items`, so a model is independent
    of held-out data. Ids that occur only in `held_out` splits come next. Ids that occur only in a
    `--valid` or `--test` file are UNKNOWN.

    Each cold-start user has one rating in the split `new_users`, and the others in `history`.
    The field names from `key` to `parts` are keys of the stored manifest.
    """

    directory: StorageDirectory
    key: str
    scale: RatingScale
    users: int
    items: int
    sizes: dict[str, int]  # row count by split
    held_out: list[str]  # the splits that were sampled from the training source
    checksums: dict[str, str]  # by table name
    origin: dict[str, str]  # the dtypes of the input's id columns, and its dataframe library
    columns: dict[str, dict[str, Any]] = field(default_factory=dict)  # source columns by split
    parts: list[Part] = field(default_factory=list)  # of `train`; format 5 has one table instead
    _tables: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_tables": {}}  # each process creates its own memory maps

    @classmethod
    def from_directory(cls, directory: StorageDirectory, exchange: Exchange) -> Self | None:
        """Open and verify stored ratings, or return None if there is no valid manifest.

        Raises `CorruptFileError` if a table is missing or does not match its checksum.
        """
        if (fields := directory.read_manifest(ARTIFACT_TYPE, versions=FORMAT_VERSIONS)) is None:
            return None
        fields["parts"] = parts = [Part(*entry) for entry in fields.get("parts", ())]
        ratings = cls(directory, scale=RatingScale.from_dict(fields.pop("scale")), **fields)
        for name, checksum in ratings.checksums.items():
            ratings._tables[name] = directory.map_table(f"{name}.arrow", checksum, refresh=True)
        verify_parts(directory, parts, exchange.fit_to_partitions(len(parts)))
        return ratings

    def write_manifest(self) -> None:
        fields = {k: v for k, v in vars(self).items() if k not in ("directory", "_tables")}
        fields["scale"] = asdict(self.scale)
        self.directory.write_manifest(ARTIFACT_TYPE, fields, version=FORMAT_VERSIONS[-1])

    def get_table(self, name: str) -> pa.Table:
        """Return a split, or the table `users`, `items` or `keywords`.

        This reads the whole split `train` into memory; the others are memory-mapped.
        """
        return (rows := self.get_rows(name)).slice(0, len(rows))

    def get_rows(self, name: str) -> pa.Table | MultipartTable:
        """Like `get_table`, but read only the slices that are taken from the result."""
        if name not in self._tables:
            self._tables[name] = (
                MultipartTable(self.directory, self.parts)
                if name == "train" and self.parts
                else self.directory.map_table(f"{name}.arrow", self.checksums[name])
            )
        return self._tables[name]

    def get_ids(self, role: str) -> pa.ChunkedArray:
        """Return the raw ids of `role` ("user" or "item") in index order."""
        return self.get_table(f"{role}s")["id"]

    def compute_unknown_fractions(self) -> dict[str, dict[str, float]]:
        """Return the fraction of `valid` and `test` rows with an id that has no training rating.

        The result is keyed by split, and then by `user`, `item` and `either`.
        """
        fractions: dict[str, dict[str, float]] = {}
        for name in (name for name in ("valid", "test") if name in self.sizes):
            user, item = (self.get_table(name)[role].to_numpy() for role in ("user", "item"))
            is_unknown = {
                "user": (user == UNKNOWN) | (user >= self.users),
                "item": (item == UNKNOWN) | (item >= self.items),
            }
            is_unknown["either"] = is_unknown["user"] | is_unknown["item"]
            fractions[name] = {key: float(mask.mean()) for key, mask in is_unknown.items()}
        return fractions
