"""Tells whether undoing a mistake makes inputs more like a reference sample.

Likeness is the Mahalanobis distance to the sample, on a coarse copy of each input. The sample
also sets the bar: each of its rows is scored by a fit that left that row out, which shows how much
an undoing can seem to help an input that was right all along.
"""

from collections.abc import Callable

import numpy as np

from workbench._debug.pictures import Layout
from workbench._triton.tensors import Array

FEWEST_ROWS = 20
_FOLDS = 4
_GRID = 14
_SHRINKAGE = 1.0  # of the mean variance, added to each feature's
_BAR = 0.995  # of right batches score below it
_DRAWS = 2000


class Likeness:
    def __init__(self, reference: Array, layout: Layout | None) -> None:
        self._reference, self._layout = reference, layout
        features = self._features(reference)
        self._fold = np.random.default_rng(0).permutation(len(reference)) % _FOLDS
        self._fits = [_Fit(features[self._fold != fold]) for fold in range(_FOLDS)]

    def is_better(self, rows: Array, undo: Callable[[Array], Array]) -> bool | None:
        """None if the sample cannot tell. `undo` must be its own inverse."""
        usual = np.concatenate(
            [
                self._gain(fit, self._reference[self._fold == fold], undo)
                for fold, fit in enumerate(self._fits)
            ]
        )
        # The scores are skewed, so batches are drawn from them rather than taken as normal.
        batches = np.random.default_rng(0).choice(usual, (_DRAWS, min(len(rows), len(usual))))
        doubt = 2 * usual.std(ddof=1) / np.sqrt(len(usual))  # about the sample itself
        bar = max(0.0, float(np.quantile(batches.mean(axis=1), _BAR) + doubt))
        if usual.mean() + 2 * doubt >= 0:  # the sample looks much the same either way
            return None
        gain = np.mean([self._gain(fit, rows, undo) for fit in self._fits])
        # Inputs with the mistake score the opposite of right ones.
        return bool(gain > 0) if abs(gain) > bar else None

    def _gain(self, fit: "_Fit", rows: Array, undo: Callable[[Array], Array]) -> Array:
        before, after = (fit.distance(self._features(each)) for each in (rows, undo(rows)))
        return np.asarray(np.log(before / after))

    def _features(self, rows: Array) -> Array:
        if self._layout is None:
            flat = rows.reshape(len(rows), -1)
            return flat[:, :: -(-flat.shape[1] // _GRID**2)].astype(np.float64)
        grey = self._layout.channels_last(rows).mean(axis=-1, dtype=np.float64)
        for axis in (1, 2):
            side = grey.shape[axis]
            starts = np.linspace(0, side, min(side, _GRID), endpoint=False).astype(int)
            grey = np.add.reduceat(grey, starts, axis=axis)
        return np.asarray(grey.reshape(len(rows), -1))


class _Fit:
    def __init__(self, features: Array) -> None:
        self._mean = features.mean(axis=0)
        centred = features - self._mean
        covariance = centred.T @ centred / len(features)
        floor = _SHRINKAGE * covariance.diagonal().mean() + 1e-12
        self._precision = np.linalg.inv(covariance + floor * np.eye(len(covariance)))

    def distance(self, features: Array) -> Array:
        centred = features - self._mean
        return np.asarray(((centred @ self._precision) * centred).sum(axis=1) + 1e-12)
