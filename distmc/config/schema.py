"""The `Config` schema and its sections."""

from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import Field, field_validator, model_validator

from distmc.config.base import Count, Fraction, Settings, Weight
from distmc.config.models import AnyModelSettings, CustomSettings, ModelSettings

RANKING_METRICS = ("mrr", "ndcg", "mrr@10")
CANDIDATE_COUNT = 500  # candidates that MCCL ranks per user, in addition to the requested k


def get_metric_sign(metric: str) -> int:
    """Return the sign that makes `metric` a loss: -1 if higher is better, otherwise 1."""
    return -1 if metric in RANKING_METRICS else 1


def _omit_default(default: Any) -> Any:
    """Declare a field that is not serialized at its `default`, so older cache keys stay valid."""
    return Field(default, exclude_if=lambda value: value == default)


class ReadOptions(Settings):
    """Overrides for the inference of a file's format and columns.

    `user`, `item`, `rating`, `time` and `text` each take a header or a 1-based column position.
    """

    user: str | None = None
    item: str | None = None
    rating: str | None = None
    time: str | None = None
    text: str | None = None  # review column, for models that use text
    unrated: str | None = _omit_default(None)  # comma-separated values that mean "not rated"
    dates: Literal["day-first", "month-first", "year-first"] | None = None
    encoding: str | None = None
    sheet: str | None = None

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, encoding: str | None) -> str | None:
        try:
            "".encode(encoding or "utf-8")
        except LookupError:
            raise ValueError(f"unknown encoding {encoding!r}") from None
        return encoding

    @field_validator("unrated", mode="before")
    @classmethod
    def _join_values(cls, values: Any) -> Any:
        return ",".join(map(str, values)) if isinstance(values, list | tuple | set) else values

    def fill_columns(self, headers: Mapping[str, str]) -> Self:
        """Return a copy in which each unset column option is set to `headers[role]`.

        Numeric headers are skipped, because they would be parsed as positions.
        """
        unset = {role: name for role, name in headers.items() if getattr(self, role) is None}
        return self.model_copy(update={r: n for r, n in unset.items() if not n.isdecimal()})


class DataSettings(Settings):
    read: ReadOptions = ReadOptions()
    strays: Literal["stop", "drop", "keep"] = "stop"  # how to handle outlier ratings
    core: Count = 1  # k of the k-core filter: the minimum rating count per user and item
    split: Literal["random", "per-user", "one-per-user", "time"] = "random"
    valid: Annotated[float, Field(gt=0, lt=1)] = 0.05
    test: Fraction = 0.05
    # Fraction of users held out as cold-start users; one rating of each is predicted from that
    # user's other ratings.
    new_users: Fraction = 0.0
    max_held_out: Count = 100_000  # maximum size of each of the validation and test splits

    @model_validator(mode="after")
    def _validate_split_fractions(self) -> Self:
        if self.valid + self.test >= 1:
            raise ValueError(f"valid + test must be less than 1, got {self.valid + self.test:g}")
        return self


class SamplingSettings(Settings):
    # Maximum neighbors sampled for each of the target user and the target item.
    neighbours: Annotated[int, Field(ge=1, le=1000)] = 100
    passes: Count = 1  # independent samples of every training subgraph
    enough: Count = 10**9  # subgraph count at which no further sampling pass is added
    budget_gib: Weight = 10.0  # if the shards would be larger, subgraphs are sampled on the fly
    # The remaining settings apply only to featurized subgraphs. `considered` is the size of the
    # candidate pool from which the neighbors are selected.
    considered: Annotated[int, Field(ge=1, le=1000)] = 128
    negatives: Annotated[int, Field(ge=1, le=1000)] = 31  # negative items per rated item
    untimed: Fraction = 0.25  # fraction of training examples whose timestamp is dropped
    # Fraction of training examples sampled as if the data ended at a random time before the
    # example's timestamp.
    ahead: Fraction = 0.25


class TrainingSettings(Settings):
    epochs: Count = 30
    patience: Count = 5  # early stopping: epochs without improvement in `monitor`
    # A later epoch replaces the best one if its `monitor` metric is within this relative tolerance.
    tolerance: Fraction = 0.0
    monitor: Literal["rmse", "mae", "nmae", "mrr", "mrr@10", "ndcg"] = "rmse"
    batch_size: Count = 128  # global, over all workers
    learning_rate: Annotated[float, Field(gt=0)] = 0.001
    schedule: Literal["constant", "one-cycle"] = "constant"
    weight_decay: Weight = 0.0  # decoupled, as in AdamW
    # Decoupled weight decay per data pass, divided evenly among its steps.
    sweep_decay: Weight = 0.0
    l2: Weight = 0.0  # adds l2 * |W|^2 to the loss
    epoch_examples: Count = 10_000_000  # maximum examples per epoch
    # Until this many data passes are complete, training continues beyond `epochs` for as long as
    # the `monitor` metric improves.
    min_passes: Weight = _omit_default(0)
    # Time limit on all epochs together.
    minutes: Annotated[float, Field(gt=0)] | None = _omit_default(None)
    grow_with_workers: bool = False
    # `grow_with_workers` enlarges the batch only while the first `epochs` epochs still total this
    # many steps.
    min_steps: Count = _omit_default(1)
    precision: Literal["auto", "float32", "bfloat16"] = "auto"  # of training matmuls

    @model_validator(mode="after")
    def _validate_penalties(self) -> Self:
        if self.l2 and (self.weight_decay or self.sweep_decay):
            raise ValueError("l2 is an alternative to weight_decay and sweep_decay: set those to 0")
        return self


class EvaluationSettings(Settings):
    ranking: bool = False
    ranking_users: Count = 10_000  # users sampled for the metrics against 99 negatives
    catalogue_users: Count = 100  # users sampled for the full-catalog metrics


class RecoverySettings(Settings):
    """Fault tolerance. These settings do not affect results, so they may change on resume."""

    checkpoint_seconds: Weight = 60.0  # interval within an epoch; each epoch also ends with one
    retries: Annotated[int, Field(ge=0)] = 3  # maximum worker restarts since the last checkpoint
    wait_seconds: Weight = 600.0  # timeout for resources on a busy or autoscaling cluster


class GPUSettings(Settings):
    """GPU settings. They affect only rounding and random noise, so they may change on resume."""

    # Enables padded batches, Triton kernels, CUDA graphs and the GPU Gibbs sampler.
    fast_path: bool = False
    cache_share: Fraction = 0.25  # fraction of free device memory used to cache examples


class MemberSettings(Settings):
    """The config sections that are specific to one member of a blend."""

    sampling: SamplingSettings = SamplingSettings()
    model: AnyModelSettings
    training: TrainingSettings = TrainingSettings()

    @field_validator("model")
    @classmethod
    def _require_distribution(cls, model: ModelSettings) -> ModelSettings:
        if not model.probabilistic or isinstance(model, BlendSettings):
            raise ValueError(f"{model.name} cannot be blended; mccl, deep-mmmf and bpmf can")
        return model


class BlendSettings(ModelSettings):
    implementation = "distmc.models.blend:Blend"

    name: Literal["blend"] = "blend"
    members: Annotated[
        dict[Annotated[str, Field(pattern=r"^[\w-]+$")], MemberSettings], Field(min_length=1)
    ]


class Config(Settings):
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    data: DataSettings = DataSettings()
    sampling: SamplingSettings = SamplingSettings()
    model: AnyModelSettings
    training: TrainingSettings = TrainingSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    recovery: RecoverySettings = RecoverySettings()
    gpu: GPUSettings = GPUSettings()

    @model_validator(mode="after")
    def _validate_monitor(self) -> Self:
        for member in self.members.values():
            if (
                metric := member.training.monitor
            ) in RANKING_METRICS and not member.model.has_ranker:
                raise ValueError(f"{member.model.name} has no ranker for {metric}; mccl has one")
        return self

    @property
    def is_blend(self) -> bool:
        return isinstance(self.model, BlendSettings)

    @property
    def members(self) -> dict[str, Self]:
        """The config of each model to fit, by name: a blend's members, or this config itself."""
        if not isinstance(self.model, BlendSettings):
            return {self.model.name: self}
        return {name: self.model_copy(update=dict(m)) for name, m in self.model.members.items()}

    @property
    def modules(self) -> list[str]:
        """The import paths of the custom models."""
        models = (member.model for member in self.members.values())
        return [model.module for model in models if isinstance(model, CustomSettings)]

    def to_dict(self) -> dict[str, Any]:
        member_sections = {"sampling", "training"} if self.is_blend else None
        return self.model_dump(mode="json", exclude=member_sections)

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.to_dict(), sort_keys=False)

    def to_flat_dict(self) -> dict[str, Any]:
        """Return the settings by dotted name, as `--set` accepts them."""
        return dict(flatten_mapping(self.to_dict()))

    def get_result_settings(self) -> dict[str, Any]:
        """Return the settings that determine the training result, by dotted name."""
        settings = self.to_flat_dict().items()
        return {key: value for key, value in settings if not key.startswith(("recovery.", "gpu."))}

    def replace_training(self, **changes: Any) -> Self:
        """Return a copy with `changes` applied to each member's training settings."""
        return self.map_training(lambda member: member.training.model_copy(update=changes))

    def remove_adaptive_budget(self) -> Self:
        """Return a copy without `min_passes` and `min_steps`, as version 0.1.0 stored its runs."""
        return self.replace_training(min_passes=0, min_steps=1)

    def map_training(self, function: Callable[[Self], TrainingSettings]) -> Self:
        """Return a copy in which each member's training settings are `function(member)`."""
        if not isinstance(self.model, BlendSettings):
            return self.model_copy(update={"training": function(self)})
        members = {
            name: self.model.members[name].model_copy(update={"training": function(member)})
            for name, member in self.members.items()
        }
        return self.model_copy(update={"model": BlendSettings(members=members)})


def flatten_mapping(nested: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield `(dotted name, value)` for each leaf of `nested`."""
    for key, value in nested.items():
        if isinstance(value, Mapping):
            yield from flatten_mapping(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
