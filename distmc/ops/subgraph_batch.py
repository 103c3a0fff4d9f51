"""The graph structure of a batch of subgraphs, in the layout that the ops require."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from distmc.ops.cpu.edge_partition import EdgePartition, partition_edges
from distmc.ops.cpu.launch import to_numpy
from distmc.ops.ragged import build_ragged_index, take_rows


@dataclass(frozen=True)
class Edges:
    """A batch of bipartite subgraphs, with one undirected edge per rating.

    The users of all subgraphs are numbered first, then their items. The users of subgraph g start
    at `node_offsets[g]`, its items at `node_offsets[G + g]` and its edges at `edge_offsets[g]`. A
    subgraph's first user and first item are its target nodes, and no edge joins those two.

    Nodes and edges from the last offsets on are padding. Padding edges join only padding nodes, of
    which there is at least one, and a padding subgraph is empty.
    """

    user_E: Tensor  # int32
    item_E: Tensor  # int32
    level_E: Tensor  # uint8
    edge_offsets: Tensor
    node_offsets: Tensor
    node_count: int
    level_count: int

    @property
    def graph_count(self) -> int:
        return len(self.edge_offsets) - 1

    @property
    def targets(self) -> Tensor:
        """The node indices of the target users, followed by those of the target items."""
        return self.node_offsets[:-1]

    @cached_property
    def is_item_N(self) -> Tensor:
        user_count = self.node_offsets[self.graph_count]
        return _create_range(self.node_count, self.node_offsets) >= user_count

    @property
    def directions(self) -> list[tuple[Tensor, Tensor]]:
        """The (receiver, sender) node indices for both edge directions."""
        return [(self.user_E, self.item_E), (self.item_E, self.user_E)]

    @cached_property
    def message_indices(self) -> list[tuple[Tensor, Tensor]]:
        """`directions`, with each receiver replaced by the row `receiver * level_count + level`."""
        stride = self.level_count
        return [(to_E * stride + self.level_E, from_E) for to_E, from_E in self.directions]

    @property
    def target_message_indices(self) -> list[tuple[Tensor, Tensor]]:
        """`message_indices` with rows only for `targets`; -1 for edges that touch no target."""
        row_E, sender_E = self.partition.target_row_E, self.partition.neighbor_E
        return [(torch.from_numpy(row_E), torch.from_numpy(sender_E))]

    @property
    def sizes(self) -> Tensor:
        """The node count and the edge count of each subgraph, with shape (G, 2)."""
        node_count_G = self.node_offsets.diff().view(2, self.graph_count).sum(0)
        return torch.stack([node_count_G, self.edge_offsets.diff()], dim=1)

    def select_subgraphs(
        self, index_SB: Tensor, mask_SB: Tensor, node_capacity: int, edge_capacity: int
    ) -> tuple["Edges", Tensor]:
        """Gather the subgraphs `index_SB` into a padded batch for each of S steps.

        `mask_SB` is false for padding. Also returns each selected node's index in `self`.
        """
        segments = torch.cat([index_SB, index_SB + self.graph_count], dim=1), mask_SB.repeat(1, 2)
        nodes = build_ragged_index(self.node_offsets, *segments, node_capacity)
        edges = build_ragged_index(self.edge_offsets, index_SB, mask_SB, edge_capacity)
        # Distribute padding edges over the padding nodes, as atomic adds to one node serialize.
        node_count_S1 = nodes.indptr[:, -1:]
        padding_SE = _create_range(edge_capacity, index_SB) % (node_capacity - node_count_S1)
        padding_SE += node_count_S1
        user_SE, item_SE = (
            (take_rows(node_E, edges.source_SE) + shift_SB.gather(1, edges.row_SE))
            .where(edges.mask_SE, padding_SE)
            .int()
            for node_E, shift_SB in zip(
                (self.user_E, self.item_E), nodes.shift_SB.chunk(2, dim=1), strict=True
            )
        )
        level_SE = take_rows(self.level_E, edges.source_SE)
        offsets = edges.indptr, nodes.indptr
        padded = Edges(user_SE, item_SE, level_SE, *offsets, node_capacity, self.level_count)
        return padded, nodes.source_SE

    @cached_property
    def partition(self) -> EdgePartition:
        structure = (self.user_E, self.item_E, self.level_E, self.edge_offsets, self.node_offsets)
        return partition_edges(self.level_count, *map(to_numpy, structure))


def _create_range(stop: int, like: Tensor) -> Tensor:
    return torch.arange(stop, device=like.device)
