r"""The Gibbs sampler.

A rating's level is the number of cutpoints below a latent value (Albert and Chib, 1993):

.. math:: z_{ui} \sim N(p_u \cdot q_i + a_u + b_i + c_{day} + c_{u, day},\ 1 / \tau_u \tau_i)

The prior mean of a user's factors and bias is a linear function of the items that they rated, and
likewise for an item and its raters. This is the implicit feedback of SVD++ on both node types, the
strongest model of Rendle, Zhang and Koren (2019):

.. math:: p_u \sim N(\mu + |I_u|^{-1/2} \sum_{j \in I_u} y_j,\ \Lambda^{-1})

Every variance is sampled too, so there is no regularization weight to tune. In the saved state,
`centre` is μ, `precision` is Λ, `implicit` is y, and `steadiness` is the noise precision τ.

Suffixes: E ratings, in the order of `graph.by_user`; N nodes of one type; D factors, then the bias.
"""

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor
from torch.nn.functional import pad

from distmc.data.rating_scale import RatingScale
from distmc.graph.csr import Graph
from distmc.models.bpmf import steps
from distmc.models.bpmf.kernels import FactorInputs, ImplicitInputs
from distmc.models.bpmf.layouts import NODE_TYPE_NAMES, RatingLayout, build_layouts
from distmc.models.bpmf.randomness import RandomSource
from distmc.models.bpmf.temporal_effects import TemporalEffects
from distmc.models.initial_weights import InitialWeights

NOISE_PRIOR_COUNTS = {"user": 30.0, "item": 100.0}  # pseudo-counts of the noise precision prior
State = dict[str, Tensor]


def compute_rank(graph: Graph, max_rank: int) -> int:
    """Return the factorization rank: `min(8 * ceil(density / 16), max_rank)`.

    `density` is the rating count of `graph` divided by its total number of users and items.
    """
    density = len(graph.by_user.levels) / (graph.by_user.node_count + graph.by_item.node_count)
    return min(8 * int(np.ceil(density / 16)), max_rank)


class GibbsSampler:
    """One Markov chain. `state`, the current draw, is its only mutable and checkpointed data."""

    def __init__(
        self,
        graph: Graph,
        scale: RatingScale,
        rank: int,
        rng: np.random.Generator,
        device: torch.device,
    ) -> None:
        self.device, self.layouts = device, build_layouts(graph, device)
        self.temporal_effects = TemporalEffects.from_ratings(graph.by_user, device)
        self._level_E = torch.tensor(graph.by_user.levels, device=device)
        state = {"cutpoints": torch.from_numpy(1.2 * ndtri(scale.frequencies.cumsum()[:-1]))}
        for layout in self.layouts:
            factors_ND = rng.normal(0, 0.1, (layout.rows.node_count, rank + 1))
            state |= {
                f"{layout.name}.factors": torch.from_numpy(factors_ND).float(),
                f"{layout.name}.implicit": torch.zeros(layout.columns.node_count, rank + 1),
                f"{layout.name}.centre": torch.zeros(rank + 1),
                f"{layout.name}.precision": torch.full((rank + 1,), 10.0),
                f"{layout.name}.steadiness": torch.ones(layout.rows.node_count),
            }
        state |= {f"{e.name}.effects": torch.zeros(len(e.keys)) for e in self.temporal_effects}
        self.state = move_state(state, device)

    def load_initial_weights(self, initial_weights: InitialWeights) -> None:
        """Initialize `state` from `initial_weights`, the posterior summary of a previous run.

        If the summary has a higher rank, only its leading factors, which are the largest, are used.
        """
        state = move_state(self.state, "cpu")
        for node_type, name in enumerate(NODE_TYPE_NAMES):
            factors_ND = state[f"{name}.factors"].numpy()
            width = initial_weights.weights[f"{name}.vectors"].shape[1]
            vectors_NK = np.zeros((len(factors_ND), width))
            initial_weights.copy_weight(f"{name}.vectors", vectors_NK, node_type)
            rank = min(factors_ND.shape[1] - 1, vectors_NK.shape[1])
            factors_ND[:, :rank] += vectors_NK[:, :rank]
            initial_weights.copy_weight(f"{name}.bias", factors_ND[:, -1], node_type)
            precision_N = state[f"{name}.steadiness"].numpy()
            initial_weights.copy_weight(f"{name}.steadiness", precision_N, node_type)
        initial_weights.copy_weight("cutpoints", state["cutpoints"].numpy())
        self.state = move_state(state, self.device)

    def run_iteration(self, rng: RandomSource) -> State:
        """Draw every variable once. Returns the conditional means, which have lower variance."""
        state, (users, items) = self.state, self.layouts
        weight_E = state["user.steadiness"].index_select(0, users.node_E)
        weight_E *= state["item.steadiness"].index_select(0, items.node_E)
        score_E = steps.compute_scores(users, state["user.factors"], state["item.factors"])
        for effects in self.temporal_effects:
            steps.add_effects(score_E, state[f"{effects.name}.effects"], effects.group_E)
        error_E = self._draw_latents(score_E, weight_E, rng)
        means = {}
        for effects in self.temporal_effects:
            name = f"{effects.name}.effects"
            means[name], state[name] = effects.draw_effects(state[name], error_E, weight_E, rng)
        for layout in self.layouts:
            prior_mean_ND = self._draw_prior(layout, rng)
            inputs = FactorInputs(
                state[f"{layout.name}.factors"],
                state[f"{layout.other}.factors"],
                prior_mean_ND,
                state[f"{layout.name}.precision"],
                rng.draw_normal_samples(prior_mean_ND.shape),
                error_E,
                weight_E,
            )
            means[f"{layout.name}.factors"] = steps.draw_factors(layout, inputs)
        self._draw_noise_precisions(error_E, rng)
        return state | means

    def _draw_latents(self, score_E: Tensor, weight_E: Tensor, rng: RandomSource) -> Tensor:
        """Draw the latent values z, and return z - `score_E`.

        Also moves the cutpoints by half a Newton step on the likelihood. Sampling them conditional
        on z, as standard Gibbs sampling does, mixes too slowly.
        """
        cutpoint_T = self.state["cutpoints"]
        bounds = pad(pad(cutpoint_T, (1, 0), value=-np.inf), (0, 1), value=np.inf)
        error_E, sums = steps.draw_latents(
            self._level_E, bounds, score_E, weight_E, rng.draw_uniform_samples(len(score_E))
        )
        gradient_T, diagonal_T, off_diagonal_T = sums[:, 1:-1]
        band_T = off_diagonal_T[:-1]
        hessian_TT = (diagonal_T + 1).diag() + band_T.diag(1) + band_T.diag(-1)
        step_T = torch.linalg.solve_ex(hessian_TT, gradient_T).result / 2
        self.state["cutpoints"] = cutpoint_T + limit_step(cutpoint_T, step_T)
        return error_E

    def _draw_prior(self, layout: RatingLayout, rng: RandomSource) -> Tensor:
        """Draw the hyperparameters of `layout`; return the prior mean of each node's factors."""
        keys = (f"{layout.name}.{key}" for key in ("factors", "implicit", "centre", "precision"))
        factors_ND, implicit_MD, center_D, precision_D = (self.state[key] for key in keys)
        noise_MD = rng.draw_normal_samples(implicit_MD.shape)
        implicit_precision_D = _draw_column_precisions(implicit_MD, rng)
        target_ND = factors_ND - center_D
        inputs = ImplicitInputs(target_ND, implicit_MD, precision_D, implicit_precision_D, noise_MD)
        residual_ND = steps.draw_implicit_factors(layout, inputs, rng)
        noise_D = rng.draw_normal_samples(center_D.shape, torch.float64)
        mean_D = residual_ND.mean(0, dtype=torch.float64)
        shift_D = (mean_D + noise_D / (len(residual_ND) * precision_D).sqrt()).float()
        center_D += shift_D
        residual_ND -= shift_D
        precision_D.copy_(_draw_column_precisions(residual_ND, rng))
        return factors_ND - residual_ND

    def _draw_noise_precisions(self, error_E: Tensor, rng: RandomSource) -> None:
        square_E = error_E.square()
        for layout in self.layouts:
            other_E = self.state[f"{layout.other}.steadiness"].index_select(0, layout.neighbor_E)
            weighted_E = other_E.mul_(square_E)
            squares_N = steps.sum_groups(weighted_E, layout.node_E, layout.rows.node_count)
            prior_count = NOISE_PRIOR_COUNTS[layout.name]
            drawn_N = rng.draw_precision(layout.degree_N, squares_N, prior_count)
            self.state[f"{layout.name}.steadiness"] = drawn_N


def move_state(state: State, device: torch.device | str) -> State:
    return {name: tensor.to(device) for name, tensor in state.items()}


def limit_step(cutpoint_T: Tensor, step_T: Tensor) -> Tensor:
    """Halve `step_T` until it preserves at least half of each gap in `cutpoint_T`."""
    excess = pad((-2 * step_T.diff() / cutpoint_T.diff()).nan_to_num(), (0, 1), value=1).max()
    return step_T * (excess.log2().ceil() * -np.log(2)).exp()


def _draw_column_precisions(values_ND: Tensor, rng: RandomSource) -> Tensor:
    # Sum in float64, so that the float32 result does not depend on the threads' summation order.
    return rng.draw_precision(len(values_ND), values_ND.square().sum(0, dtype=torch.float64))
