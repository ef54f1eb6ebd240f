"""How far rounding may move a gap between two logits under each mask, from the errors that a search has measured."""

from collections.abc import Sequence

import numpy as np
from scipy.ndimage import convolve

DEVIATIONS = 5.0  # a margin is so many root mean square errors, and more while few errors are known
BORROWED_TRIALS = 4  # the errors of a cell's neighbours count as at most so many trials of its own
LEAST_ERROR = 1e-3  # float32 itself may make one so large


class Margins:
    """The margins of one cheap type, for a grid of cells that has `columns` columns."""

    def __init__(self, cells: int, columns: int) -> None:
        self.columns, self.deviations = columns, DEVIATIONS
        self.measured = np.zeros(cells, int)  # how many trials of each cell were computed in both types
        self.squares, self.largest = np.zeros(cells), np.zeros(cells)

    def add(self, cell: int, errors: Sequence[Sequence[float]]) -> None:
        """Count one trial's errors. Only its worst step counts, since the later steps have far smaller ones."""
        sizes = np.nan_to_num(np.abs(errors), nan=np.inf)
        # A trial with no larger error may not have been rounded at all, so it says nothing of the others.
        if sizes.max() <= LEAST_ERROR:
            return
        self.measured[cell] += 1
        self.squares[cell] += np.square(sizes).mean(1).max()
        self.largest[cell] = max(self.largest[cell], sizes.max())

    def widen(self) -> None:
        self.deviations *= 2

    def by_cell(self) -> np.ndarray:
        """Return each cell's margin. It is NaN where no error of the cell or of its neighbours is known."""
        others = self._of_neighbours(self.measured)
        borrowed = np.minimum(others, BORROWED_TRIALS)
        known = np.where(self.measured + borrowed > 0, self.measured + borrowed, np.nan)
        pooled = (self.squares + borrowed * self._of_neighbours(self.squares) / np.maximum(others, 1)) / known
        deviation = np.sqrt(np.maximum(pooled, self.squares / np.maximum(self.measured, 1)))
        return np.maximum(self.deviations * (1 + 2 / known) * deviation, self.largest)

    def _of_neighbours(self, values: np.ndarray) -> np.ndarray:
        around = [[1, 1, 1], [1, 0, 1], [1, 1, 1]]
        return convolve(values.reshape(-1, self.columns), around, mode="constant").ravel()
