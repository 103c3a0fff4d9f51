"""Deep MMMF whose user and threshold towers encode the user's rating history."""

import math
from typing import Any, ClassVar, NamedTuple, Self, cast

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import logit
from torch import Tensor, nn

from distmc.config import Config
from distmc.config.models import DeepMMMFSettings
from distmc.data.rating_scale import RatingScale
from distmc.dataset.batch_sampler import LocalBatch
from distmc.dataset.prepared import PreparedDataset
from distmc.graph.csr import Graph
from distmc.models.batch import compute_masked_sum
from distmc.models.context import InferenceContext
from distmc.models.factorization.ordinal import ItemFactors, UserFactors
from distmc.models.factorization.scorer import Factors
from distmc.models.history_batch import HistoryBatch
from distmc.models.network import Dense, Network, Output
from distmc.models.network_scorer import NetworkScorer
from distmc.models.scorer import Scorer
from distmc.ops.gaussian_sample import sample_latent
from distmc.ops.random import apply_dropout
from distmc.ops.sparse import CsrIndex, sddmm, spmm

# Multiplies the parameters that need larger updates than the dense layers, since Adam's step size
# is the same for all parameters.
STEP_SCALE = 10.0
LOGITS_PER_STD = 2.0  # approximate, for ratings that are hard to predict
SHORT_FRACTION = 0.04  # fraction of the training histories truncated to simulate new users
# With n < FULL_RATE_RATINGS target ratings per batch, the learning rate is multiplied by
# sqrt(n/FULL_RATE_RATINGS).
FULL_RATE_RATINGS = 200
LARGE_CATALOG = 1 << 18
SENTINEL_OFFSET = 40.0  # places the outer thresholds beyond any score
PROBIT_SCALE = math.pi / 8  # marginalizes the embedding noise in closed form (MacKay, 1992)


def _make_zero_layer(input_width: int, output_width: int) -> Dense:
    """Return a zero-initialized layer, so that the model starts as linear factorization."""
    layer = Dense(input_width, output_width)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class ItemEncoding(NamedTuple):
    vector_ID: Tensor  # the first entry is the item's bias
    log_std_ID: Tensor
    divergence_I: Tensor  # the item's KL divergence divided by its rating count


class ItemTower(nn.Module):
    r"""A Gaussian item embedding, whose precision grows with the item's rating count n:

    .. math:: z \sim N\big(\mu_i, 1 / (1 + c\, n_i)\big), \quad \text{against the prior } N(0, 1)

    The KL divergence from the prior is the model's regularizer. It counts once per item and data
    pass, so its relative weight grows as the data shrinks, and it needs no tuning.
    """

    degree_C: Tensor

    def __init__(self, settings: DeepMMMFSettings, item_count: int) -> None:
        super().__init__()
        rank, self.noise = settings.rank, settings.noise
        self.register_buffer("degree_C", torch.zeros(item_count + 1))
        self.mean_CD = nn.Parameter(torch.randn(item_count + 1, rank).mul_(0.3).div_(STEP_SCALE))
        self.log_certainty_D = nn.Parameter(torch.full((rank,), -2 / STEP_SCALE))
        self.log_gain_D = nn.Parameter(torch.linspace(-1, -2.5, rank) / STEP_SCALE)
        self.layers = nn.Sequential(Dense(rank + 1, rank), nn.SiLU(), _make_zero_layer(rank, rank))

    def forward(self, item_I: Tensor, gathered_ID: Tensor | None) -> ItemEncoding:
        mean_ID = self.mean_CD.index_select(0, item_I) if gathered_ID is None else gathered_ID
        degree_I1 = self.degree_C.index_select(0, item_I)[:, None]
        z_ID = mean_ID * (STEP_SCALE * (degree_I1 > 0))
        log_std_ID = -0.5 * (degree_I1 * (STEP_SCALE * self.log_certainty_D).exp()).log1p()
        z_ID, divergence_I = sample_latent(
            torch.cat([z_ID, log_std_ID], dim=1), self.noise and self.training
        )
        log_gain_D = STEP_SCALE * self.log_gain_D
        z_ID = z_ID * log_gain_D.exp()
        change_ID = self.layers(torch.cat([z_ID, degree_I1.log1p() / 3], dim=1))
        vector_ID = z_ID.add(change_ID, alpha=1 / 3)
        return ItemEncoding(
            vector_ID, log_std_ID + log_gain_D, divergence_I / degree_I1[:, 0].clamp(min=1)
        )


class UserTower(nn.Module):
    """Fits a user vector to the history in `model.readings` learned updates on the residuals."""

    def __init__(self, settings: DeepMMMFSettings, profile_width: int) -> None:
        super().__init__()
        rank, width, self.dropout = settings.rank, settings.width, settings.dropout
        self.start = Dense(rank + profile_width, width)
        shape = settings.readings, rank + 1
        self.log_shrinkage_SD = nn.Parameter(torch.full(shape, 1.5 / STEP_SCALE))
        self.log_step_SD = nn.Parameter(torch.zeros(shape))
        self.steps = nn.ModuleList(Dense(rank + 1, width) for _ in range(settings.readings))
        self.out = _make_zero_layer(width, rank + 1)
        self.constant_D = nn.Parameter(torch.eye(rank + 1)[0])

    def forward(
        self, item_ID: Tensor, value_E: Tensor, history: CsrIndex, profile_UP: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return user vectors and hidden activations.

        The last column of `item_ID` is all ones, and multiplies the user bias.
        """
        count_U1 = history.indptr.diff()[:, None]
        pooled_UD = spmm(item_ID, torch.ones_like(value_E), history)[:, :-1] / (count_U1 + 2)
        hidden_UH = self.start(torch.cat([3 * pooled_UD, profile_UP], dim=1))
        fitted_UD = self.constant_D.expand(len(count_U1), -1)
        user_UD = fitted_UD + self.out(F.silu(hidden_UH))
        for n, step in enumerate(self.steps):
            error_E = value_E - sddmm(user_UD, item_ID, history)
            shrinkage_D = (STEP_SCALE * self.log_shrinkage_SD[n]).exp()
            change_UD = spmm(item_ID, error_E, history) / (count_U1 + shrinkage_D)
            change_UD = change_UD * (STEP_SCALE * self.log_step_SD[n]).exp()
            hidden_UH, fitted_UD = hidden_UH + step(change_UD), fitted_UD + change_UD
            active_UH = apply_dropout(F.silu(hidden_UH), self.dropout if self.training else 0)
            user_UD = fitted_UD + self.out(active_UH)
        return user_UD, active_UH


class DeepMMMF(Network):
    r"""The probability that a rating exceeds a threshold is logistic in the margin:

    .. math:: P(r_{ij} > t) = \sigma\big(f_U(H_i) \cdot f_V(V_j) - f_\theta(H_i)_t\big)

    H is the user's history. Training masks some of its ratings, and maximizes their likelihood
    given the rest.
    """

    supports_padding = True
    node_type_by_weight: ClassVar = {"item.mean_CD": 1, "item.degree_C": 1}

    basis_RK: Tensor
    first_threshold: Tensor
    log_gap_T: Tensor

    def __init__(
        self, settings: DeepMMMFSettings, scale: RatingScale, item_count: int, seed: int
    ) -> None:
        super().__init__(scale)
        self.settings, self.item_count, self.seed = settings, item_count, seed
        # A batch encodes each of its distinct items, which takes kilobytes per item.
        self.cpu_scoring_batch_size = 1 << (16 if item_count <= LARGE_CATALOG else 12)
        prior_T = logit(scale.frequencies.cumsum()[:-1])
        self.register_constants(basis_RK=scale.basis.T, first_threshold=prior_T[0])
        self.register_constants(log_gap_T=np.log(np.diff(prior_T)))
        knot_count = len(scale.basis)
        self.item = ItemTower(settings, item_count)
        self.user = UserTower(settings, knot_count + 2)
        self.thresholds = _make_zero_layer(settings.width, knot_count + 1)

    @property
    def table(self) -> nn.Parameter:
        return self.item.mean_CD

    def initialize_from_data(self, data: PreparedDataset) -> None:
        self.item.degree_C[:-1] = torch.from_numpy(data.graph.by_item.degrees)
        self.ratings_per_user = data.ratings.sizes["train"] / data.ratings.users
        # Only users with two or more ratings train the user tower. If batches have few such
        # ratings, Adam takes full steps on noise, and the tower's refinement steps diverge.
        degree_U, batch_size = data.graph.by_user.degrees, data.config.training.batch_size
        rating_count = batch_size * self.settings.asked * (degree_U * (degree_U > 1)).mean()
        self.learning_rate_factor = min(1.0, math.sqrt(max(rating_count, 1) / FULL_RATE_RATINGS))

    @classmethod
    def from_config(
        cls, config: Config, scale: RatingScale, user_count: int, item_count: int
    ) -> Self:
        return cls(cast(Any, config.model), scale, item_count, config.seed)

    def to_scorer(self, config: Config, context: InferenceContext) -> Scorer:
        return NetworkScorer(config, self, context, Factors(self, config.model, context))

    def collate(self, local_batch: LocalBatch, graph: Graph) -> HistoryBatch:
        options = self.item_count, self.seed, self.settings.asked, SHORT_FRACTION
        return HistoryBatch.from_rows(local_batch, graph, self.scale, *options)

    def compute_user_factors(
        self, user_U: np.ndarray, time_U: np.ndarray, graph: Graph
    ) -> UserFactors:
        batch = HistoryBatch.from_full_histories(user_U, graph, self.item_count).to(self.device)
        item_ID = F.pad(self.item(batch.item_I, None).vector_ID, (0, 1), value=1)
        user_UD, threshold_UT = self._encode_users(item_ID, batch)
        variance_US = F.pad(PROBIT_SCALE * user_UD[:, :-1].square(), (0, 1), value=1)
        return UserFactors(user_UD, threshold_UT[:, 1:-1], variance_US)

    def compute_item_factors(self, item_I: np.ndarray) -> ItemFactors:
        items = self.item(torch.from_numpy(item_I).to(self.device), None)
        tensors = items.vector_ID, (2 * items.log_std_ID).exp()
        return ItemFactors(*(F.pad(tensor, (0, 1), value=1) for tensor in tensors))

    def forward(self, batch: HistoryBatch) -> Output:
        items = self.item(batch.item_I, batch.gathered_ID)
        item_ID = F.pad(items.vector_ID, (0, 1), value=1)
        user_UD, threshold_UT = self._encode_users(item_ID, batch)
        score_B1 = sddmm(user_UD, item_ID, batch.targets)[:, None]
        user_B = batch.targets.group_E.clamp(max=len(user_UD) - 1)  # padding has no user
        margin_BT = threshold_UT.index_select(0, user_B) - score_B1
        if not self.training:
            variance_ID = (2 * items.log_std_ID).exp()
            variance_B = sddmm(user_UD[:, :-1].square(), variance_ID, batch.targets)
            margin_BT = margin_BT * (1 + PROBIT_SCALE * variance_B[:, None]).rsqrt()

        cdf_BT = margin_BT.detach()[batch.target_index_B].sigmoid()
        output = self.decode_probabilities(cdf_BT.diff(dim=1))
        if not self.training:
            return output
        level_B1 = batch.level_B.long()[:, None]
        low_B, high_B = margin_BT.gather(1, torch.cat([level_B1, level_B1 + 1], dim=1)).unbind(1)
        between_B = -(low_B - high_B).clamp(max=-1e-6).expm1()
        log_probability_B = F.logsigmoid(high_B) + F.logsigmoid(-low_B) + between_B.log()
        # Divide by the expected target count, so that every rating has the same weight.
        expected_count = batch.total * self.ratings_per_user * self.settings.asked
        divergence_B = items.divergence_I.index_select(0, batch.targets.row_E)
        sum_2 = compute_masked_sum(torch.stack([-log_probability_B, divergence_B]), batch.mask_B)
        levels, kl = (sum_2 / expected_count).unbind()
        terms = {"levels": levels, "kl": kl}
        return output._replace(loss=levels + self.settings.beta * kl, terms=terms)

    def _encode_users(self, item_ID: Tensor, batch: HistoryBatch) -> tuple[Tensor, Tensor]:
        """Return the vectors and thresholds of the users in `batch`."""
        value_E = self.standardized_R.index_select(0, batch.level_E)
        user_UD, hidden_UH = self.user(item_ID, value_E, batch.inputs, self._compute_profile(batch))
        threshold_UT, inverse_scale_U1 = self._decode_thresholds(hidden_UH)
        return user_UD * inverse_scale_U1, threshold_UT

    def _compute_profile(self, batch: HistoryBatch) -> Tensor:
        """Return features of each user's rating count and distribution over the rating scale."""
        history = batch.inputs
        count_U1 = history.indptr.diff()[:, None]
        ones_E = self.basis_RK.new_ones(len(batch.level_E))
        histogram_UK = spmm(self.basis_RK, ones_E, CsrIndex(history.indptr, batch.level_E))
        count_features = [count_U1.log1p() / 3, 1 / (count_U1 + 1)]
        return torch.cat([3 * histogram_UK / (count_U1 + 2), *count_features], dim=1)

    def _decode_thresholds(self, hidden_UH: Tensor) -> tuple[Tensor, Tensor]:
        """Return ascending thresholds, with a sentinel at each end, and the score multiplier."""
        out_UK = self.thresholds(hidden_UH)
        adjustment_UR, inverse_scale_U1 = out_UK[:, 1:] @ self.basis_RK.T, out_UK[:, :1].exp()
        gap_UT = (self.log_gap_T + adjustment_UR[:, 1:-1]).exp()
        lowest_U1 = self.first_threshold - adjustment_UR[:, :1]
        threshold_UT = torch.cat([lowest_U1, gap_UT], dim=1).cumsum(1)
        low_U1 = threshold_UT[:, :1] - SENTINEL_OFFSET
        high_U1 = threshold_UT[:, -1:] + SENTINEL_OFFSET
        return torch.cat([low_U1, threshold_UT, high_U1], dim=1), LOGITS_PER_STD * inverse_scale_U1
