"""Model settings classes, their capability flags, and the registry that maps names to them."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, JsonValue, SerializeAsAny

from distmc.config.base import Count, Fraction, Settings, Weight

InputType = Literal["pairs", "histories", "subgraphs", "described subgraphs"]
Widths = Annotated[tuple[Count, ...], Field(min_length=1)]


class ModelSettings(Settings):
    """Base class. A subclass with a default `name` is registered, so that configs can select it."""

    implementation: ClassVar[str]  # import path of the model class, as `package.module:Class`
    input_type: ClassVar[InputType] = "pairs"
    # Predicts a probability per rating level, even for unknown ids. If False, pairs with an unknown
    # id fall back to the bias model.
    probabilistic: ClassVar[bool] = True
    uses_time: ClassVar[bool] = False
    uses_text: ClassVar[bool] = False
    has_ranker: ClassVar[bool] = False  # `score` is trained with a ranking loss
    uses_gradients: ClassVar[bool] = True  # trained by gradient descent, on any number of workers
    # Whether the model generalizes to (users, items) added to the graph after training.
    inductive: ClassVar[tuple[bool, bool]] = (True, True)
    max_margin: ClassVar[bool] = False  # has per-user thresholds, which the report plots

    name: str

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        if not (name := cls.model_fields["name"]).is_required():
            REGISTRY[name.default] = cls


def _validate_model(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if (name := str(value.get("name"))) not in REGISTRY:
        raise ValueError(f"unknown model {name!r}; expected one of {', '.join(REGISTRY)}")
    return REGISTRY[name].model_validate(value)


REGISTRY: dict[str, type[ModelSettings]] = {}
AnyModelSettings = Annotated[SerializeAsAny[ModelSettings], BeforeValidator(_validate_model)]


class TwoViewSettings(ModelSettings):
    views: Literal["both", "denoising", "vgae"] = "both"
    width: Count = 64
    attention_layers: Count = 3
    encoder_layers: Count = 3
    alpha: Weight = 0.001  # reconstruction loss weight
    beta: Weight = 0.001  # KL divergence weight
    contrast: Weight = 0.001  # InfoNCE weight; the paper's lambda
    temperature: Annotated[float, Field(gt=0)] = 0.5
    noise: bool = True
    dropout: Fraction = 0.0


class PaperMCCLSettings(TwoViewSettings):
    implementation = "distmc.models.mccl.paper:PaperMCCL"
    input_type = "subgraphs"
    probabilistic = False

    name: Literal["mccl-paper"] = "mccl-paper"


class MCCLSettings(TwoViewSettings):
    implementation = "distmc.models.mccl.model:MCCL"
    input_type = "described subgraphs"
    uses_time = has_ranker = True

    name: Literal["mccl"] = "mccl"
    # If False, the rating head uses only node labels and edges, as in the paper.
    features: bool = True
    head_width: Count = 64


class CustomSettings(ModelSettings):
    implementation = "distmc.models.custom:Custom"
    input_type = "described subgraphs"
    uses_time = True

    name: Literal["custom"] = "custom"
    module: str = ""  # import path of the model class
    options: dict[str, JsonValue] = Field(default_factory=dict)  # constructor keyword arguments


class PaperMMMFSettings(ModelSettings):
    implementation = "distmc.models.deep_mmmf.paper:PaperMMMF"
    max_margin = True
    probabilistic = False
    inductive = (False, False)

    name: Literal["deep-mmmf-paper"] = "deep-mmmf-paper"
    # Embedding width, then layer widths. `threshold_tower` gets an additional output layer with one
    # unit per threshold of the rating scale.
    tower: Widths = (100, 256, 128, 100)
    threshold_tower: Widths = (32, 16)
    dropout: Fraction = 0.2


class DeepMMMFSettings(ModelSettings):
    implementation = "distmc.models.deep_mmmf.model:DeepMMMF"
    max_margin = True
    input_type = "histories"
    inductive = (True, False)

    name: Literal["deep-mmmf"] = "deep-mmmf"
    rank: Count = 64
    width: Count = 128  # hidden width of both towers
    readings: Count = 3  # refinement steps of the user tower over the history
    asked: Annotated[float, Field(gt=0, lt=1)] = 0.3  # fraction of each history masked as targets
    beta: Weight = 1.2  # KL weight of the item embeddings; 1 gives the standard ELBO
    noise: bool = True
    dropout: Fraction = 0.0


class BPMFSettings(ModelSettings):
    implementation = "distmc.models.bpmf.trainer:BPMF"
    uses_time = True
    uses_gradients = False
    inductive = (False, False)

    name: Literal["bpmf"] = "bpmf"
    max_rank: Count = 48
    sweeps: Count = 10  # Gibbs iterations per epoch
