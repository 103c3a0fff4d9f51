"""Fits a user to their ratings with the items frozen, for models with per-user embeddings.

A user's vector and thresholds are those of an unknown user plus a combination of the trained users'
principal components, with a Gaussian prior. The loss is logistic at every threshold, hence convex,
and a few Newton steps minimize it. Users are fitted independently.

Suffixes: E the user's ratings, K principal components, D factors, T thresholds.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from distmc.models.factorization.ordinal import ItemFactors, UserFactors

COMPONENT_COUNT = 48
PRIOR_INFLATION = 1.5  # regularization shrinks the trained users, understating their variance
MAX_ITERATIONS, MAX_STEP_NORM = 12, 3.0
FISHER_INFORMATION = 1 / 3  # of one logistic observation, about the location parameter


@dataclass(frozen=True)
class FoldIn:
    vector_D: np.ndarray
    threshold_T: np.ndarray
    variance_S: np.ndarray  # the mean over the trained users
    vector_KD: np.ndarray
    threshold_KT: np.ndarray

    @classmethod
    def from_users(cls, trained: UserFactors, unknown: UserFactors) -> "FoldIn":
        """Build the prior: centered on `unknown`, with the principal components of `trained`."""
        vector_UD, threshold_UT, variance_US = (t.cpu().double().numpy() for t in trained)
        stacked = np.hstack([vector_UD, threshold_UT])
        _, singular_values, axes = np.linalg.svd(stacked - stacked.mean(0), full_matrices=False)
        axes = (axes * singular_values[:, None])[:COMPONENT_COUNT]
        axes = axes * PRIOR_INFLATION / np.sqrt(len(stacked))
        vector_D, threshold_T, _ = (t[0].cpu().double().numpy() for t in unknown)
        return cls(vector_D, threshold_T, variance_US.mean(0), *np.hsplit(axes, [len(vector_D)]))

    def fit_coefficients(self, items: ItemFactors, level_E: np.ndarray) -> np.ndarray:
        """Return the MAP component coefficients of a user who rated `items` at `level_E`."""
        vector_ED, variance_ES = (t.cpu().double().numpy() for t in items)
        inverse_std_E1 = (variance_ES @ self.variance_S)[:, None] ** -0.5
        base_margin_ET = self.threshold_T - (vector_ED @ self.vector_D)[:, None]
        # The Jacobians of the scores and of the thresholds with respect to `latent_K`.
        score_EK, threshold_KT = vector_ED @ self.vector_KD.T, self.threshold_KT
        below_ET = level_E[:, None] <= np.arange(len(self.threshold_T))
        # One rating's thresholds are not independent trials, so weight them as one observation.
        cdf_ET = expit(base_margin_ET * inverse_std_E1)
        information_E = (cdf_ET * (1 - cdf_ET)).sum(1).clip(FISHER_INFORMATION)
        weight_E1 = FISHER_INFORMATION / information_E[:, None]
        latent_K = np.zeros(len(threshold_KT))
        for _ in range(MAX_ITERATIONS if len(level_E) else 0):
            margin_ET = base_margin_ET + latent_K @ threshold_KT - (score_EK @ latent_K)[:, None]
            cdf_ET = expit(margin_ET * inverse_std_E1)
            grad_ET = (cdf_ET - below_ET) * weight_E1 * inverse_std_E1
            hessian_ET = cdf_ET * (1 - cdf_ET) * weight_E1 * inverse_std_E1**2
            grad_K = latent_K + threshold_KT @ grad_ET.sum(0) - grad_ET.sum(1) @ score_EK
            cross_KK = threshold_KT @ hessian_ET.T @ score_EK
            hessian_KK = np.eye(len(latent_K)) - cross_KK - cross_KK.T
            hessian_KK += threshold_KT * hessian_ET.sum(0) @ threshold_KT.T
            hessian_KK += score_EK.T * hessian_ET.sum(1) @ score_EK
            norm = float(np.linalg.norm(step_K := np.linalg.solve(hessian_KK, grad_K)))
            latent_K -= step_K * MAX_STEP_NORM / max(norm, MAX_STEP_NORM)
            if norm < 1e-4:
                break
        return latent_K
