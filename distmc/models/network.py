"""The base class of the models that are trained by gradient descent, and their dense layer."""

from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distmc.config import Config
from distmc.data.rating_scale import RatingScale
from distmc.dataset.batch_sampler import LocalBatch
from distmc.dataset.prepared import PreparedDataset
from distmc.errors import DistmcError
from distmc.graph.csr import Graph
from distmc.models.batch import Batch
from distmc.models.context import InferenceContext
from distmc.models.initial_weights import InitialWeights
from distmc.models.network_scorer import NetworkScorer
from distmc.models.scorer import Scorer, Weights
from distmc.ops.cpu.activation import LINEAR
from distmc.ops.dense import apply_dense
from distmc.ops.precision import use_float32

GPU_SCORING_FACTOR = 4


class Output(NamedTuple):
    prediction_B: Tensor  # the expected rating, on the original scale
    level_B: Tensor  # the index of the predicted level
    probability_BR: Tensor | None = None
    score_BC: Tensor | None = None  # ranking scores of the target item, then of any negatives
    # Training only. `loss` and each of `terms` are this worker's contribution to a mean over the
    # global batch.
    loss: Tensor | None = None
    terms: dict[str, Tensor] | None = None


class Network(nn.Module):
    """A model whose `forward` maps the result of `collate` to an `Output`."""

    cpu_scoring_batch_size: int
    uses_every_weight: ClassVar[bool] = True  # every parameter gets a gradient in every step
    supports_padding: ClassVar[bool] = (
        False  # the loss ignores the padding of `Batch.select_examples`
    )
    # Names of the weights with one row per user (0) or per item (1).
    node_type_by_weight: ClassVar[dict[str, int]] = {}

    learning_rate_factor = 1.0  # `initialize_from_data` may lower it

    levels_R: Tensor
    standardized_R: Tensor

    def __init__(self, scale: RatingScale) -> None:
        super().__init__()
        self.scale = scale
        # Ratings stay in float64: the gaps between levels may be tiny relative to their values.
        self.register_buffer("levels_R", torch.tensor(scale.levels, dtype=torch.float64), False)
        self.register_constants(standardized_R=scale.z_scores)

    @classmethod
    def from_config(
        cls, config: Config, scale: RatingScale, user_count: int, item_count: int
    ) -> Self:
        """Build an untrained network. Override this if the constructor has another signature."""
        return cls(config.model, scale, user_count, item_count)  # type: ignore[arg-type, call-arg]

    @classmethod
    @use_float32()
    def create_scorer(
        cls, config: Config, weights: Weights, context: InferenceContext, device: torch.device
    ) -> Scorer:
        with torch.random.fork_rng(devices=[]):  # initialization must not advance the caller's RNG
            network = cls.from_config(config, context.scale, *context.training_extent[:2])
        try:
            network.load_state_dict(dict(weights))
        except RuntimeError as error:
            raise DistmcError(f"the saved weights do not match the model: {error}") from None
        return network.to(device).eval().to_scorer(config, context)

    def to_scorer(self, config: Config, context: InferenceContext) -> Scorer:
        return NetworkScorer(config, self, context)

    def compute_thresholds(self, user: int, item_E: np.ndarray) -> tuple[Tensor, Tensor] | None:
        """See `Scorer.compute_thresholds`."""
        return None

    def register_constants(self, **arrays: Any) -> None:
        """Register `arrays` as float32 buffers that follow the device but are not saved."""
        for name, values in arrays.items():
            self.register_buffer(name, torch.tensor(np.asarray(values), dtype=torch.float32), False)

    @property
    def device(self) -> torch.device:
        return self.levels_R.device

    @property
    def scoring_batch_size(self) -> int:
        """The inference batch size: cache-sized on a CPU, larger on a GPU to amortize launches."""
        factor = GPU_SCORING_FACTOR if self.device.type == "cuda" else 1
        return self.cpu_scoring_batch_size * factor

    @property
    def table(self) -> nn.Parameter | None:
        """The sparsely updated embedding table, if the network's batches are `TableBatch`es."""
        return None

    def load_initial_weights(self, initial_weights: InitialWeights) -> None:
        for name, weight in (weights := self.state_dict()).items():
            if name != "_extra_state":  # `initialize_from_data` sets it from the new data
                initial_weights.copy_weight(
                    name, weight.numpy(), self.node_type_by_weight.get(name)
                )
        self.load_state_dict(weights)

    def initialize_from_data(self, data: PreparedDataset) -> None:
        """Set any state that depends on the training data. Called before the first step."""

    def fold_in_users(self, user_N: np.ndarray, graph: Graph) -> Self:
        """Return a network that can score `user_N`, whose ratings in `graph` have changed."""
        return self

    def collate(self, local_batch: LocalBatch, graph: Graph) -> Batch:
        """Build the input of `forward`. Runs in loader threads, concurrently with training.

        A network whose rows are subgraphs must not use `graph`.
        """
        raise NotImplementedError

    def decode_probabilities(self, probability_BR: Tensor) -> Output:
        """Return the mean rating and the median level of each distribution over the levels."""
        probability_BR = probability_BR.detach()
        median_B = (probability_BR[:, :-1].cumsum(1) < 0.5).sum(1)
        standardized_B = (probability_BR @ self.standardized_R).double()
        return Output(self.scale.mean + self.scale.std * standardized_B, median_B, probability_BR)

    def decode_ratings(self, prediction_B: Tensor) -> Output:
        """Clamp `prediction_B` to the rating scale, and find the nearest level of each."""
        prediction_B = prediction_B.clamp(self.scale.low, self.scale.high)
        midpoints_T = self.levels_R[:-1].lerp(self.levels_R[1:], 0.5)
        return Output(prediction_B, torch.bucketize(prediction_B, midpoints_T))

    def normalize_ratings(self, ratings: Tensor) -> Tensor:
        """Min-max normalize `ratings`: the lowest level maps to 0 and the highest to 1."""
        return ((ratings - self.scale.low) / (self.scale.high - self.scale.low)).float()

    def decode_normalized_ratings(self, normalized_B: Tensor) -> Output:
        """Return the output for predictions in the units of `normalize_ratings`."""
        rating_B = self.levels_R[0].lerp(self.levels_R[-1], normalized_B.detach().double())
        return self.decode_ratings(rating_B)

    def decode_z_scores(self, z_B: Tensor) -> Output:
        """Return the output for predictions given as z-scores."""
        return self.decode_ratings(self.scale.mean + self.scale.std * z_B.detach().double())

    def compute_squared_error(self, z_B: Tensor, batch: Batch, reduction: str = "sum") -> Tensor:
        """Return the squared error of `z_B` against the z-scores of the batch's ratings."""
        target_B = ((batch.rating_B - self.scale.mean) / self.scale.std).float()
        return F.mse_loss(z_B, target_B, reduction=reduction)

    def compute_level_losses(
        self, logit_BR: Tensor, probability_BR: Tensor, batch: Batch
    ) -> dict[str, Tensor]:
        """Return each example's cross-entropy, and the squared error of its expected rating."""
        mean_B = probability_BR @ self.standardized_R
        return {
            "final": self.compute_squared_error(mean_B, batch, "none"),
            "levels": F.cross_entropy(logit_BR, batch.level_B.long(), reduction="none"),
        }


def create_uniform_parameter(bound: float, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))


class Dense(nn.Module):
    """Fused dropout, affine map and activation. `weight` is (input_width, output_width)."""

    def __init__(self, input_width: int, output_width: int, activation: int = LINEAR) -> None:
        super().__init__()
        self.weight = create_uniform_parameter(input_width**-0.5, input_width, output_width)
        self.bias = create_uniform_parameter(input_width**-0.5, output_width)
        self.activation = activation

    def forward(self, x_ND: Tensor, dropout_rate: float = 0) -> Tensor:
        dropout_rate *= self.training
        return apply_dense(x_ND, self.weight, self.bias, self.activation, dropout_rate)
