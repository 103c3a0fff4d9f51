"""The interface of retrievers. Suffixes: U users, I items, C candidates."""

from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from torch import Tensor


class Candidates(NamedTuple):
    """The retrieved item indices per user."""

    item_UC: np.ndarray
    score_UC: np.ndarray | None = None  # from an exact retriever


class Retriever(Protocol):
    """Selects the candidate items of each user from the catalog."""

    is_exact: ClassVar[bool]  # if true, the candidates are the top items, with final scores

    def prepare_request(self, time: float, allowed_I: np.ndarray) -> Any:
        """Return the `request` for `retrieve_candidates`, from `time` and the mask `allowed_I`.

        Called once per request, before any worker thread starts.
        """

    def retrieve_candidates(self, request: Any, user_U: np.ndarray, count: int) -> Candidates:
        """Return `count` items that `request` allows and that each user has not rated.

        Shorter lists are padded with the item -1 or the score -inf. Must be thread-safe.
        """


def select_top_items(item_UC: Tensor, score_UC: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the `count` items with the highest scores, and those scores, on the CPU."""
    score_UK, index_UK = score_UC.topk(min(count, score_UC.shape[1]))
    return item_UC.gather(1, index_UK.cpu()), score_UK.cpu()
