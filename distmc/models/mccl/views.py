"""The denoising view, the variational view and the loss that all MCCL variants share."""

from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distmc.config import Config
from distmc.config.models import TwoViewSettings
from distmc.data.rating_scale import RatingScale
from distmc.models.batch import SubgraphBatch, compute_masked_sum
from distmc.models.mccl.layers import LayerStack, RelationalLayer
from distmc.models.network import Dense, Network, Output
from distmc.ops.dense import apply_dense
from distmc.ops.edge_dot import compute_edge_dot
from distmc.ops.gaussian_sample import sample_latent
from distmc.ops.losses import compute_info_nce
from distmc.ops.ragged import mask_prefix
from distmc.ops.subgraph_batch import Edges
from distmc.runtime import collectives

LABEL_COUNT = 4  # target user, target item, other user, other item


class Latents(NamedTuple):
    z_NH: Tensor
    divergence_N: Tensor  # KL from the unit Gaussian
    target_2BH: Tensor  # the rows of `z_NH` for the target users, then for the target items
    # For the global batch: the edge and node counts, then with two views the target rows, then
    # with padding their mask.
    exchange: collectives.PendingSum


class VariationalView(nn.Module):
    """A variational graph encoder (Kipf and Welling, 2016); algorithm 2 of the MCCL paper."""

    def __init__(
        self, settings: TwoViewSettings, input_width: int, level_count: int, residual: bool
    ) -> None:
        super().__init__()
        width, self.noise = settings.width, settings.noise
        widths = [input_width] + [width] * (settings.encoder_layers - 1)
        layers = [RelationalLayer(d, width, level_count) for d in widths]
        self.encoder = LayerStack(layers, settings.dropout, residual)
        self.moments = Dense(width, 2 * width)  # the mean, then the log standard deviation
        nn.init.constant_(self.moments.bias[width:], -3.0)

    def forward(self, x_ND: Tensor, edges: Edges, norm_E: Tensor | None) -> tuple[Tensor, Tensor]:
        return sample_latent(self.moments(self.encoder(x_ND, edges, norm_E)), self.noise)

    def compute_means(
        self, x_ND: Tensor, edges: Edges, norm_E: Tensor | None = None, targets_only: bool = False
    ) -> Tensor:
        weight, bias = (t.chunk(2, -1)[0] for t in (self.moments.weight, self.moments.bias))
        return apply_dense(self.encoder(x_ND, edges, norm_E, targets_only), weight, bias)


class TwoViewNetwork(Network):
    r"""The base class of the MCCL variants, whose loss is equation 14 of the MCCL paper.

    The loss terms of the two views use ratings normalized to [0, 1].

    .. math:: L = L_{head} + L_{denoising} + L_{vgae}
                  + \alpha L_{reconstruction} + \beta L_{KL} + \lambda L_{contrast}

    A single-view ablation has only that view's terms, and no contrastive term.
    """

    supports_padding = True

    normalized_relation_R: Tensor

    def __init__(
        self, settings: TwoViewSettings, scale: RatingScale, relation_ratings: np.ndarray
    ) -> None:
        super().__init__(scale)
        self.settings = settings
        normalized_R = self.normalize_ratings(torch.from_numpy(relation_ratings))
        self.register_constants(normalized_relation_R=normalized_R)
        self.denoising: LayerStack | None = None
        self.vgae: VariationalView | None = None

    @classmethod
    def from_config(
        cls, config: Config, scale: RatingScale, user_count: int, item_count: int
    ) -> Self:
        return cls(config.model, scale)  # type: ignore[arg-type, call-arg]

    def sample_latents(
        self, x_ND: Tensor, batch: SubgraphBatch, norm_E: Tensor | None = None
    ) -> Latents | None:
        """Sample the variational view, if training one, and start the loss's only all-reduce.

        Call this before the other layers, so that their computation hides the all-reduce.
        """
        if not (self.vgae and self.training):
            return None
        z_NH, divergence_N = self.vgae(x_ND, batch.edges, norm_E)
        target_2BH, rows = select_targets(z_NH, batch.edges), []
        if self.denoising:
            rows = [target_2BH.transpose(0, 1), *([] if batch.mask_B is None else [batch.mask_B])]
        padded = (collectives.pad_rows(row, batch.offset, batch.global_size) for row in rows)
        exchange = collectives.PendingSum(_count_elements(batch.edges).float(), *padded)
        return Latents(z_NH, divergence_N, target_2BH, exchange)

    def add_loss(
        self,
        output: Output,
        head_losses: dict[str, Tensor],
        views: dict[str, Tensor],
        latents: Latents | None,
        batch: SubgraphBatch,
    ) -> Output:
        """Return `output` with the total loss and its terms.

        `head_losses` are per example. `views` maps each view's name to its embeddings of the target
        users and of the target items.
        """
        settings, target_B = self.settings, self.normalize_ratings(batch.rating_B)
        losses = head_losses | {  # equations 4 and 5: each view's own squared error
            name: F.mse_loss(self._decode_products((u * i).sum(1)), target_B, reduction="none")
            for name, (u, i) in views.items()
        }
        terms = batch.average_losses(losses)
        if latents:
            sum_2 = self._sum_autoencoder_losses(latents, batch)
            count_2, *negatives = latents.exchange.wait()
            if negatives:  # equation 11
                second_G2H, *mask = negatives
                pair = views["denoising"], second_G2H
                contrast_B = compute_info_nce(*pair, settings.temperature, batch.offset, *mask)
                terms |= batch.average_losses({"contrast": contrast_B})
            terms["reconstruction"], terms["kl"] = (sum_2 / count_2.detach().clamp(min=1)).unbind()
        weights = {"reconstruction": settings.alpha, "kl": settings.beta}
        weights["contrast"] = settings.contrast
        weighted = [weights[name] * t if name in weights else t for name, t in terms.items()]
        return output._replace(loss=torch.stack(weighted).sum(), terms=terms)

    def _decode_products(self, products: Tensor) -> Tensor:
        return (products / self.settings.width**0.5).sigmoid()

    def _sum_autoencoder_losses(self, latents: Latents, batch: SubgraphBatch) -> Tensor:
        """Return the sums of the reconstruction loss over edges and of the KL loss over nodes.

        These are equations 6 and 9.
        """
        edges = batch.edges
        observed_E = self.normalized_relation_R.index_select(0, edges.level_E.int())
        decoded_E = self._decode_products(compute_edge_dot(latents.z_NH, edges))
        losses = F.mse_loss(decoded_E, observed_E, reduction="none"), latents.divergence_N
        sums = [
            compute_masked_sum(
                loss, None if batch.mask_B is None else mask_prefix(count, len(loss))
            )
            for loss, count in zip(losses, _count_elements(edges).unbind(), strict=True)
        ]
        return torch.stack(sums)


def _count_elements(edges: Edges) -> Tensor:
    """Return the edge count and the node count, without padding."""
    return torch.stack([edges.edge_offsets[-1], edges.node_offsets[-1]])


def select_targets(x_NH: Tensor, edges: Edges) -> Tensor:
    return x_NH.index_select(0, edges.targets).unflatten(0, (2, edges.graph_count))


def encode_node_labels(edges: Edges) -> Tensor:
    label_N = 2 + edges.is_item_N
    label_N[edges.targets] -= 2
    return (label_N[:, None] == torch.arange(LABEL_COUNT, device=label_N.device)).float()
