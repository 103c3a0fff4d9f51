"""Adam and AdamW through the functional interface of `torch.optim`.

The `torch.optim.Optimizer` classes import `torch._dynamo`, which takes over a second in every
training process. They also cannot update rows that were gathered from an embedding table.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam

from distmc.runtime import collectives

BETAS, EPSILON = (0.9, 0.999), 1e-8


class AdamOptions(NamedTuple):
    weight_decay: float  # decoupled (AdamW); if nonzero, `l2` is ignored
    l2: float

    def apply_update(
        self,
        state: list[list[Tensor]],
        grads: list[Tensor],
        step_count: Tensor,
        learning_rate: float | Tensor,
    ) -> None:
        """Apply one Adam update to `state` in place.

        `state` holds three lists: the weights, the first moments and the second moments.
        `step_count` is the number of updates, including this one.
        """
        weights, first, second = state
        previous_counts = (step_count - 1).float().repeat(len(weights))  # `adam` increments them
        adam(
            *(weights, grads, first, second, [], [*previous_counts.unbind()]),
            fused=True,
            decoupled_weight_decay=bool(self.weight_decay),
            lr=learning_rate,
            beta1=BETAS[0],
            beta2=BETAS[1],
            weight_decay=self.weight_decay or 2 * self.l2,
            eps=EPSILON,
            amsgrad=False,
            maximize=False,
        )


class Adam:
    def __init__(self, weights: list[Tensor], options: AdamOptions) -> None:
        self._weights, self._options = weights, options
        self._step_count = weights[0].new_zeros((), dtype=torch.int64)
        self._moments = [[torch.zeros_like(weight) for weight in weights] for _ in BETAS]

    @torch.no_grad()
    def step(self, learning_rate: float | Tensor, all_reduce: bool = False) -> None:
        """Update the weights and clear their gradients. A missing gradient is treated as zero.

        `all_reduce` first averages the gradients over the workers, for a network without DDP.
        """
        grads = [torch.zeros_like(w) if w.grad is None else w.grad for w in self._weights]
        grads = collectives.average_gradients(grads) if all_reduce else grads
        self._step_count += 1
        state = [self._weights, *self._moments]
        self._options.apply_update(state, grads, self._step_count, learning_rate)
        for weight in self._weights:
            weight.grad = None

    def state_dict(self) -> dict[str, Tensor]:
        """Return the state tensors by reference; copying into them restores the state."""
        moments = {f"{k}.{n}": t for k in (0, 1) for n, t in enumerate(self._moments[k])}
        return moments | {"steps": self._step_count}
