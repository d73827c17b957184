"""The sizes of step that an engine chooses among, which are those it has graphs for."""

from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from vllm.v1.worker.gpu.spec_decode.burst.budget import costs
from vllm.v1.worker.gpu.spec_decode.burst.options import Options

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# Of a step with trees. Matrix products cost the same up to each of these.
TREE_ROWS = 4, 8, 16, 32, 64, 96, *(n << i for i in range(8) for n in (128, 192))
# A step may have this many rows, or as many as chains of the draft's depth would.
SPARE_ROWS = 512
# With trees, these have graphs. A prefill leaves less choice, so they are closer.
GRAPH_ROWS = *TREE_ROWS[:6], *range(128, 1024, 64), *range(1024, 2049, 128)


class Choices(NamedTuple):
    """Each is [choices], rising. The first is plain decoding."""

    sizes: np.ndarray  # under which their times are kept
    rows: np.ndarray
    widths: np.ndarray  # the most drafts of any one request
    guesses: np.ndarray


@dataclass(frozen=True)
class Menu:
    depth: int
    most: int  # drafts of a request
    max_rows: int  # that the scheduler puts in a step
    has_trees: bool

    @classmethod
    def of(cls, config: "VllmConfig", has_trees: bool) -> Self:
        assert config.speculative_config is not None
        most = config.num_speculative_tokens
        depth = Options.of(config.speculative_config).draft_depth or most
        return cls(
            depth, most, config.scheduler_config.max_num_batched_tokens, has_trees
        )

    @property
    def short_chains(self) -> list[int]:
        """Half of the draft's block, and a quarter of a long one."""
        half, quarter = (self.depth - 1) // 2, (self.depth - 3) // 4
        return [0] + [quarter] * (quarter >= 3) + [half] * (half >= 1)

    def most_rows(self, requests: int) -> int:
        return min(max(SPARE_ROWS, requests * (self.depth + 1)), self.max_rows)

    def guess(self, rows: np.ndarray, requests: int) -> np.ndarray:
        drafted = (rows > requests) * requests * (self.depth + 1)
        return costs.guess(rows, requests, drafted)

    def choices(self, requests: int) -> Choices:
        return _choices(self, requests)

    def rows_beside(self, prefill_rows: int, requests: int) -> np.ndarray:
        """For the trees of a step with a prefill, so that its graph has no padding."""
        most = self.choices(requests).rows[-1]
        beyond = range(GRAPH_ROWS[-1] + 64, prefill_rows + most, 64)
        rows = np.array([*GRAPH_ROWS, *beyond]) - prefill_rows
        return np.append(rows[(rows > requests) & (rows < most)], most)


@lru_cache(4096)
def _choices(menu: Menu, requests: int) -> Choices:
    limit, whole = menu.most_rows(requests), requests * (menu.most + 1)
    if menu.has_trees:
        sizes = np.array([0, *(n for n in TREE_ROWS if 1.5 * requests <= n <= limit)])
        sizes = sizes[: np.searchsorted(sizes, whole) + 1]
        rows = sizes.clip(requests, whole)
        even = -(-rows // requests) - 1
        # One request may get several times its share, but prefills need room too.
        roomy = np.minimum(3 * even + 4, menu.max_rows // (2 * requests) - 1)
        widths = np.maximum(even, roomy).clip(max=menu.most) * (sizes > 0)
    else:
        widths = np.unique([*menu.short_chains, menu.depth, menu.most])
        sizes = widths = widths[(widths == 0) | (requests * (widths + 1) <= limit)]
        rows = requests * (widths + 1)
    return Choices(sizes, rows, widths, menu.guess(rows, requests))
