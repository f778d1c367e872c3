"""`check_inputs`: look for preprocessing mistakes by comparing inputs with a reference sample.

The checks run in order, and each sees the inputs as the earlier fixes left them. So two mistakes
at once are both named, and the lines that fix them can be run from top to bottom.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any

import numpy as np

from workbench._base.display import count_of, note, tag, to_html
from workbench._base.errors import RequestError
from workbench._debug.images import Layout
from workbench._debug.tensor_display import non_finite, picture, summary
from workbench._triton.data_sets import DataSet, columns_of
from workbench._triton.tensors import Array, format_shape, shape_fits

_RANGES = {"0..1": (0, 1), "0..255": (0, 255), "-1..1": (-1, 1)}
_CONVERSIONS = {
    ("0..255", "0..1"): "{x} / 255",
    ("0..255", "-1..1"): "{x} / 127.5 - 1",
    ("0..1", "0..255"): "{x} * 255",
    ("0..1", "-1..1"): "{x} * 2 - 1",
    ("-1..1", "0..1"): "({x} + 1) / 2",
    ("-1..1", "0..255"): "({x} + 1) * 127.5",
}
_INVERSES = {"0..1": "1 - {x}", "0..255": "255 - {x}", "-1..1": "-{x}"}
_CHANNEL_MOVES: dict[tuple[int, ...], str] = {
    (2, 3, 1): "channels come first",
    (3, 1, 2): "channels come last",
}
_SAMPLE_ROWS = 1000
_OUTLINE = 16  # values that stand for a row; too few to be taken for a picture
_FAR = 10  # times the reference's spread, for data in none of the usual ranges
_FEWEST_ROWS = 20
_FOLDS = 4
_GRID = 14
_SHRINKAGE = 1.0  # of the mean variance, added to each feature's
_THRESHOLD_QUANTILE = 0.995  # of the scores of correct batches
_DRAWS = 2000


@dataclass(frozen=True)
class InputFinding:
    """One mistake in the inputs.

    `kind` is "shape", "transposed", "nan", "constant", "range" or "inverted", and `message`
    describes it. `fix` is a line of Python that corrects `x`, the inputs, or is empty if no line
    can.
    """

    kind: str
    message: str
    fix: str


class InputCheck:
    """What `check_inputs` found.

    `findings` are the mistakes, and `mended` is the inputs after each finding's `fix`. `unsure`
    says which checks could not decide, and why.
    """

    def __init__(self, inputs: Any, reference: Any) -> None:
        if isinstance(inputs, Mapping) and len(inputs) == 1 and not isinstance(reference, Mapping):
            reference = dict.fromkeys(inputs, reference)
        if (
            isinstance(reference, Mapping)
            and len(reference) == 1
            and not isinstance(inputs, Mapping)
        ):
            [reference] = reference.values()
        names = _names(inputs, reference)
        texts = [n for n in names if n and _is_text(inputs[n]) and _is_text(reference[n])]
        self._checks = checks = {
            name: _check(name, _numbers(name, inputs), _numbers(name, reference))
            for name in [name for name in names if name not in texts] or names
        }
        self.findings = [finding for check in checks.values() for finding in check.findings]
        self.unsure = [text for check in checks.values() for text in check.unsure]
        self.unsure += [f"'{name}' is text, which is not checked." for name in texts]
        mended = {name: check.mended for name, check in checks.items() if name is not None}
        self.mended: Any = {**inputs, **mended} if mended else checks[None].mended

    def _headline(self) -> str:
        if self.findings:
            return f"The inputs differ from the reference in {count_of(len(self.findings), 'way')}."
        return "No check found a difference between the inputs and the reference."

    def __repr__(self) -> str:
        found = [f"- {f.message}" + f"\n    {f.fix}" * bool(f.fix) for f in self.findings]
        return "\n".join([self._headline(), *found, *self.unsure])

    def _repr_html_(self) -> str:
        tone = "info" if self.unsure else "good"
        return to_html(
            tag("b", self._headline()) if self.findings else note(tone, self._headline()),
            (
                note("warning", f.message, tag("pre", f.fix) if f.fix else None)
                for f in self.findings
            ),
            (tag(".cards", check.cards()) for check in self._checks.values()),
            (tag(".muted", text) for text in self.unsure),
        )


def check_inputs(inputs: DataSet, reference: DataSet) -> InputCheck:
    """Look for the usual preprocessing mistakes in `inputs`, and return an `InputCheck`.

    `inputs` is one input or a batch. `reference` is a sample of correct inputs, such as the
    training data, whose first axis counts them. Each is an array, a list of rows, a dict of those
    by name, a data frame, a list of requests, or the path of perf_analyzer's input data. It checks
    the shape, the order of axes, NaN, constant inputs, the range of values, and inversion.
    """
    return InputCheck(columns_of(inputs, reference), columns_of(reference, inputs))


def _names(inputs: Any, reference: Any) -> list[str | None]:
    if not isinstance(inputs, Mapping) and not isinstance(reference, Mapping):
        return [None]
    both = isinstance(inputs, Mapping) and isinstance(reference, Mapping)
    if both and (names := [name for name in inputs if name in reference]):
        return names
    raise RequestError("give the inputs and the reference as two arrays, or as two dicts by name")


def _is_text(rows: Array | list[Array]) -> bool:
    return any(array.dtype == object for array in (rows if isinstance(rows, list) else [rows]))


def _numbers(name: str | None, given: Any) -> Array | list[Array]:
    rows: Array | list[Array] = given if name is None else given[name]
    arrays = rows if isinstance(rows, list) else [rows]
    if any(array.dtype == object or not array.size or not array.ndim for array in arrays):
        what = "the inputs and the reference" if name is None else f"'{name}'"
        raise RequestError(f"{what} must hold arrays of numbers, not text or nothing")
    return rows


def _check(name: str | None, given: Any, reference: Any) -> "_Check":
    is_ragged = isinstance(given, list) or isinstance(reference, list)
    return (_RaggedCheck if is_ragged else _Check)(name, given, reference)


def _range_of(low: float, high: float) -> str | None:
    """The narrowest usual range that holds these values, with slack for resampling."""
    if low >= -0.1 and high <= 1.2:
        return "0..1"
    if low >= -1.2 and high <= 1.2:
        return "-1..1"
    return "0..255" if low >= 0 and 32 <= high <= 255 else None


class _Check:
    """The checks on one tensor."""

    def __init__(self, name: str | None, given: Array, reference: Array) -> None:
        self.findings: list[InputFinding] = []
        self.unsure: list[str] = []
        self.mended: Any = given
        self._given = given
        self._x, self._prefix = ("x", "") if name is None else (f"x[{name!r}]", f"'{name}': ")
        if len(reference) > _SAMPLE_ROWS:
            reference = np.random.default_rng(0).choice(reference, _SAMPLE_ROWS, replace=False)
        sample = reference.astype(np.float32)
        self._reference = sample[np.isfinite(sample).reshape(len(sample), -1).all(axis=1)]
        if not len(self._reference):
            raise RequestError("every input in the reference holds NaN or infinity")
        self._low, self._high = float(self._reference.min()), float(self._reference.max())
        self._range = _range_of(self._low, self._high)
        self._layout = Layout.of(reference.shape[1:])
        reference_has_gaps = len(self._reference) < len(sample)
        if (
            self._check_shape()
            and self._check_finite(reference_has_gaps)
            and self._check_constant()
        ):
            self._check_range()
            self._check_scrambled()
            self._check_inverted_or_transposed()

    def cards(self) -> list[Any]:
        stages = {"Reference": self._reference, "Inputs": self._given}
        if self.mended is not self._given:
            stages["Mended"] = self.mended
        return [
            tag(
                ".card",
                tag("b", self._prefix + title),
                tag(".beside", picture(array, title), tag("code.values", summary(array, listed=0))),
            )
            for title, array in stages.items()
        ]

    def _found(self, kind: str, message: str, expression: str = "") -> None:
        fix = expression and f"{self._x} = {expression.format(x=self._x)}"
        self.findings.append(InputFinding(kind, self._prefix + message, fix))
        if expression:
            # Running the very line that is shown keeps the two from drifting apart. It is made of
            # the templates in this file and of numbers, never of a user's text.
            self.mended = eval(expression.format(x="x"), {"np": np, "x": self.mended})

    def _values(self) -> Array:
        return np.asarray(self.mended)

    def _check_shape(self) -> bool:
        wanted, shape = self._reference.shape[1:], self.mended.shape
        message = (
            f"The shape is {format_shape(shape)}, and the reference's is "
            f"{format_shape((-1, *wanted))}"
        )
        if shape[1:] == wanted:
            return True
        if shape == wanted:
            self._found("shape", f"{message}: the batch axis is missing.", "{x}[None]")
            return True
        long = [size for size in wanted if size != 1]
        same = [[size for size in each if size != 1] for each in (shape[1:], shape)]
        if len(shape) - len(wanted) in (0, 1) and len(wanted) <= 4:
            batch = self.mended if len(shape) > len(wanted) else self.mended[None]
            x = "{x}" if batch is self.mended else "{x}[None]"
            # Moving the channels comes first, as other orders would also swap height and width.
            orders = list(_CHANNEL_MOVES) if len(wanted) == 3 else []
            for order in [*orders, *permutations(range(1, batch.ndim))]:
                if tuple(batch.shape[axis] for axis in order) == wanted:
                    message += f": the {_CHANNEL_MOVES.get(order, 'axes are swapped')}."
                    self._found("transposed", message, f"{x}.transpose{(0, *order)}")
                    return True
        if long in same or [np.prod(wanted)] in same:
            self._found("shape", f"{message}.", f"{{x}}.reshape{(-1, *wanted)}")
            return True
        self._found("shape", f"{message}, so nothing else could be checked.")
        return False

    def _check_finite(self, reference_has_gaps: bool) -> bool:
        if trouble := non_finite(self._values()):
            if reference_has_gaps:
                self.unsure.append(
                    f"{self._prefix}The inputs have {trouble} values, but so has the reference. "
                    "Only their shape was checked."
                )
                return False
            message = f"There are {trouble} values. Look for a division by zero or missing data."
            self._found("nan", message, "np.nan_to_num({x}, posinf=0, neginf=0)")
        return True

    def _check_constant(self) -> bool:
        """Whether anything is left to check."""
        flat, usual = _flat_rows(self.mended), _flat_rows(self._reference)
        if not flat.any() or usual.any():
            return True
        message = (
            f"{flat.sum():,} of {count_of(len(flat), 'input')} hold a single value throughout, as "
            "none in the reference does. Look for a failed read, or a cast to integers."
        )
        rows = "{x}.reshape(len({x}), -1)" + ".astype(int)" * (self.mended.dtype == bool)
        keep = f"{{x}}[np.ptp({rows}, axis=1) > 0]"
        self._found("constant", message, "" if flat.all() or self._prefix else keep)
        return not flat.all()

    def _check_range(self) -> None:
        low, high = float(self.mended.min()), float(self.mended.max())
        message = (
            f"The values run from {low:.3g} to {high:.3g}, and the reference's from "
            f"{self._low:.3g} to {self._high:.3g}."
        )
        found, rows = _range_of(low, high), self._reference.reshape(len(self._reference), -1)
        unscaled = f"{message} Apply the scaling that was used in training."
        if found and found != self._range and (self._range or self._layout):
            # A dark picture in 0..255, or a bright one in -1..1, also lies within 0..1.
            alike = np.mean([_range_of(row.min(), row.max()) == found for row in rows])
            if alike ** len(self.mended) < 0.001:
                x = "{x}" if self.mended.dtype.kind == "f" else "{x}.astype(np.float32)"
                line = _CONVERSIONS.get((found, self._range or ""), "").format(x=x)
                self._found("range", message if line else unscaled, line)
            return
        spread, narrowest = self._high - self._low, np.ptp(rows, axis=1).min()
        outside = spread and max(high - self._high, self._low - low) > _FAR * spread
        if outside or (rows.shape[1] > 16 and _FAR * (high - low) < narrowest):
            self._found("range", unscaled)

    def _check_scrambled(self) -> None:
        """Channels that were moved with `reshape` leave a picture rougher than it should be."""
        layout = self._layout
        if layout is None or layout.channels == 1:
            return
        sides, channels = (layout.height, layout.width), layout.channels
        if layout.axes == "HWC":
            stored, order = (-1, channels, *sides), (0, 2, 3, 1)
        else:
            stored, order = (-1, *sides, channels), (0, 3, 1, 2)

        def fix_smooths(rows: Array) -> bool:
            mended = rows.reshape(stored).transpose(order)
            return _roughness(mended, layout) < 0.75 * _roughness(rows, layout)

        if fix_smooths(self.mended[:32]) and not fix_smooths(self._reference[:32]):
            message = "The channels were moved with reshape, which scrambles the picture."
            self._found("transposed", message, f"{{x}}.reshape{stored}.transpose{order}")

    def _check_inverted_or_transposed(self) -> None:
        if any(finding.kind == "range" and not finding.fix for finding in self.findings):
            return
        mistakes: dict[str, tuple[str, Callable[[Array], Array]]] = {}
        if self._range and self._reference[0].size > 16:
            total = sum(_RANGES[self._range])
            mistakes["inverted"] = _INVERSES[self._range], lambda rows: total - rows
        if (layout := self._layout) and layout.height == layout.width:
            axis = 1 + layout.axes.index("H")
            swap = f"{{x}}.swapaxes({axis}, {axis + 1})"
            mistakes["transposed"] = swap, lambda rows: rows.swapaxes(axis, axis + 1)
        if mistakes and len(self._reference) < _FEWEST_ROWS:
            self.unsure.append(
                f"{self._prefix}A reference of {count_of(len(self._reference), 'input')} is too "
                f"small to tell whether these are {' or '.join(mistakes)}; give {_FEWEST_ROWS}, or "
                "better a few hundred."
            )
        elif mistakes:
            distance = _ReferenceDistance(self._reference, layout)
            for kind, (expression, undo) in mistakes.items():
                verdict = distance.is_closer_after(
                    self.mended[:_SAMPLE_ROWS].astype(np.float32), undo
                )
                if verdict:
                    message = f"They look {kind}: undoing that makes them more like the reference."
                    self._found(kind, message, expression)
                elif verdict is None:
                    self.unsure.append(
                        f"{self._prefix}The sample is too small to tell whether the inputs are "
                        f"{kind}, or the reference looks much the same either way. More inputs or "
                        "a larger reference may settle it."
                    )


class _RaggedCheck(_Check):
    """The checks on rows of different shapes. They run on an outline of each row's values."""

    def __init__(self, name: str | None, given: Any, reference: Any) -> None:
        self._rows, self._shapes = given, {np.shape(row) for row in reference}
        if not isinstance(given, list) and {given.ndim} == set(map(len, self._shapes)):
            self._rows = given[None]  # one input
        if len(reference) > _SAMPLE_ROWS:
            chosen = np.random.default_rng(0).choice(len(reference), _SAMPLE_ROWS, replace=False)
            reference = [reference[index] for index in chosen]
        self._lacks_batch_axis = self._rows is not given
        super().__init__(name, _outlines(self._rows), _outlines(reference))
        self.mended = self._rows
        if any(len(shape) > 1 for shape in self._shapes):
            self.unsure.append(
                f"{self._prefix}The rows differ in shape, so inversion and swapped sides were not "
                "checked."
            )

    def cards(self) -> list[Any]:
        return []

    def _found(self, kind: str, message: str, expression: str = "") -> None:
        super()._found(kind, message, expression := expression * (kind != "constant"))
        if expression:
            each = f"[{expression.format(x='np.asarray(row)')} for row in {{x}}]"
            self.findings[-1] = replace(
                self.findings[-1], fix=f"{self._x} = {each.format(x=self._x)}"
            )
            self._rows = eval(each.format(x="x"), {"np": np, "x": self._rows})

    def _values(self) -> Array:
        return np.concatenate([np.ravel(row) for row in self._rows])

    def _check_shape(self) -> bool:
        if self._lacks_batch_axis:
            message = f"{self._prefix}This is one input: the batch axis is missing."
            self.findings.append(InputFinding("shape", message, f"{self._x} = [{self._x}]"))
        wanted = [
            each[0] if len(set(each)) == 1 else -1 for each in zip(*self._shapes, strict=False)
        ]
        for index, row in enumerate(self._rows):
            if np.shape(row) not in self._shapes and not shape_fits(np.shape(row), wanted):
                self._found(
                    "shape",
                    f"Row {index:,} has the shape {format_shape(np.shape(row))}, and the "
                    f"reference's rows have {format_shape(wanted)}.",
                )
                break
        return True

    def _check_constant(self) -> bool:
        # A short row can be constant by chance.
        return min(map(np.size, self._rows)) < _OUTLINE or super()._check_constant()


def _outlines(rows: Any) -> Array:
    """A few of each row's values, in order from its lowest to its highest. NaN sorts last."""
    ordered = (np.sort(row, axis=None) for row in rows)
    return np.array([each[np.linspace(0, len(each) - 1, _OUTLINE, dtype=int)] for each in ordered])


def _flat_rows(rows: Array) -> Array:
    flat = rows.reshape(len(rows), -1)
    return np.asarray((flat == flat[:, :1]).all(axis=1))


def _roughness(rows: Array, layout: Layout) -> float:
    pictures = layout.channels_last(rows).astype(np.float32)
    return sum(float(np.abs(np.diff(pictures, axis=axis)).mean()) for axis in (1, 2))


class _ReferenceDistance:
    """Tests whether undoing a mistake brings inputs closer to the reference sample.

    The distance is Mahalanobis, on a downsampled copy of each input. The sample also sets the
    threshold by cross-validation: each of its rows is scored by a fit that left the row out, which
    shows how much the undoing can seem to help an input that was correct all along.
    """

    def __init__(self, reference: Array, layout: Layout | None) -> None:
        self._reference, self._layout = reference, layout
        features = self._features(reference)
        self._fold = np.random.default_rng(0).permutation(len(reference)) % _FOLDS
        self._fits = [_GaussianFit(features[self._fold != fold]) for fold in range(_FOLDS)]

    def is_closer_after(self, rows: Array, undo: Callable[[Array], Array]) -> bool | None:
        """None if the sample cannot tell. `undo` must be its own inverse."""
        usual = np.concatenate(
            [
                self._gain(fit, self._reference[self._fold == fold], undo)
                for fold, fit in enumerate(self._fits)
            ]
        )
        # The scores are skewed, so batches are drawn from them rather than taken as normal.
        batches = np.random.default_rng(0).choice(usual, (_DRAWS, min(len(rows), len(usual))))
        margin = 2 * usual.std(ddof=1) / np.sqrt(len(usual))  # about the sample itself
        threshold = max(0.0, float(np.quantile(batches.mean(axis=1), _THRESHOLD_QUANTILE) + margin))
        if usual.mean() + 2 * margin >= 0:  # the sample looks much the same either way
            return None
        gain = np.mean([self._gain(fit, rows, undo) for fit in self._fits])
        # Inputs with the mistake score the opposite of right ones.
        return bool(gain > 0) if abs(gain) > threshold else None

    def _gain(self, fit: "_GaussianFit", rows: Array, undo: Callable[[Array], Array]) -> Array:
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


class _GaussianFit:
    def __init__(self, features: Array) -> None:
        self._mean = features.mean(axis=0)
        centred = features - self._mean
        covariance = centred.T @ centred / len(features)
        floor = _SHRINKAGE * covariance.diagonal().mean() + 1e-12
        self._precision = np.linalg.inv(covariance + floor * np.eye(len(covariance)))

    def distance(self, features: Array) -> Array:
        centred = features - self._mean
        return np.asarray(((centred @ self._precision) * centred).sum(axis=1) + 1e-12)
