"""Drafting a config's coordinates and features, from the names and the values of a survey's branches."""

import json
import re

import numpy as np

from bdgcnn.analysis.branches import ENTRIES_SURVEYED, Collection, Label, Survey
from bdgcnn.data.names import looks_like_energy, looks_like_truth, words
from bdgcnn.expressions import quote
from bdgcnn.io.jagged import flat

MOST_FEATURES = 12
MOST_CATEGORIES = 8
_AXES = (("eta", "phi"), ("theta", "phi"), ("x", "y", "z"), ("px", "py", "pz"), ("x", "y"))


def as_yaml(value: object) -> str:
    """The `value` as JSON, which is YAML, and keeps any name a string on one line."""
    return json.dumps(value, ensure_ascii=not str(value).isprintable())


def named(collection: Collection, word: str) -> str | None:
    """The shortest branch of the `collection` whose name ends in that `word`, if there is one."""
    endings = (name for name in collection.values if re.split(r"[._]", name.lower())[-1] == word)
    return min(endings, key=lambda name: (looks_like_truth(collection.leaf(name)), len(name)), default=None)


def axes_of(collection: Collection) -> list[str]:
    """The branches that say where a point of the `collection` is; none if no names suggest that."""
    for ends in _AXES:
        names = [name for word in ends if (name := named(collection, word))]
        if len(names) == len(ends):
            return names
    return []


def _is_steep(values: np.ndarray) -> bool:
    """Whether they are not negative, and fall as a spectrum of energies does."""
    return bool(values.min() >= 0 and np.quantile(values, 0.99) > 5 * np.median(values))


def _tamed(name: str, values: np.ndarray) -> str | dict[str, list]:
    """The input for one branch: categories, a logarithm, or whatever draws its tails in."""
    text, distinct = quote(name), np.unique(values)
    if values.dtype.kind == "U" or (
        2 < len(distinct) <= MOST_CATEGORIES and (distinct == np.floor(distinct)).all()
    ):
        return {text: (distinct if values.dtype.kind == "U" else distinct.astype(int)).tolist()}
    if len(distinct) == 2:
        return text
    if values.min() >= 0 and (looks_like_energy(name) or _is_steep(values)):
        return (
            f"log({text})"
            if values.min() > 0
            else f"log1p({text} / {np.median(values[values > 0]) / 10:.2g})"
        )
    # Around zero if that is usual, since an impact parameter's sign matters.
    low, centre, high = np.quantile(values.astype(float), [0.25, 0.5, 0.75])
    spread = (high - low) / 2 or values.std()
    shifted = text if abs(centre) < spread else f"({text} - {centre:.4g})".replace("- -", "+ ")
    return f"asinh({shifted} / {spread:.2g})"


class InputDraft:
    """The inputs for the collection `points` of a `survey`, where events have that `label`."""

    def __init__(self, survey: Survey, points: Collection, label: Label | None) -> None:
        self._points = points
        self._left_out = [
            name
            for name in points.values
            if looks_like_truth(points.leaf(name)) or (label and name == label.name)
        ]
        self._usable = {
            name: values
            for name, values in points.values.items()
            if name not in self._left_out and _varies(values)
        }
        self._axes = axes_of(points)
        numbers = {
            name: values
            for name, values in self._usable.items()
            if values.dtype.kind != "U" and name not in self._axes
        }
        energies = [name for name, values in numbers.items() if looks_like_energy(name) and values.min() >= 0]
        energies += [name for name, values in numbers.items() if values.min() > 0 and _is_steep(values)]
        self._energy = energies[0] if energies else None
        # What describes the whole row: the entry's branches, or those of the label's taus or jets.
        tree, owner = survey.tree, label.collection if label else None
        stop = min(tree.entries, ENTRIES_SURVEYED)
        kinematic = [name for name in (owner.values if owner else survey.scalars) if _is_kinematic(name)]
        self._of_rows = {
            name: values for name in kinematic[:50] if _varies(values := flat(tree.read(name, 0, stop)))
        }
        self._left_out += [
            name for name in survey.scalars if looks_like_truth(name) and not (label and name == label.name)
        ]
        self._jet = self._find_jet()

    def _find_jet(self) -> dict[str, str]:
        """The measured branches of a jet or tau that the points lie around, by their last word."""
        for eta in self._of_rows:
            prefix = eta[:-3]
            own = {
                words(name)[-1]: name
                for name in self._of_rows
                if name.startswith(prefix) and len(words(name)) == len(words(eta))
            }
            if (
                words(eta)[-1] == "eta"
                and "phi" in own
                and re.search("(?i)jet|tau", prefix)
                and not looks_like_truth(eta)
            ):
                return own
        return {}

    @property
    def observers(self) -> list[str]:
        """The jet's momentum, or else whichever energy the rows have."""
        energies = [name for name in (*self._jet.values(), *self._of_rows) if looks_like_energy(name)]
        return [quote(name) for name in energies[:1]]

    def _angles(self) -> dict[str, str]:
        """Definitions that end with u and v, the angles from the axis; none if the points have no angles."""
        texts, ends = (
            [quote(name) for name in self._axes],
            [re.split(r"[._]", name.lower())[-1] for name in self._axes],
        )
        found = {}
        if ends[:1] == ["px"]:
            found = {
                "point_eta": f"asinh({texts[2]} / hypot({texts[0]}, {texts[1]}))",
                "point_phi": f"atan2({texts[1]}, {texts[0]})",
            }
            texts = list(found)
        elif ends[1:] != ["phi"]:
            return {}
        weight = f", {quote(self._energy)}" if self._energy else ""
        centres = f"mean({texts[0]}{weight})", f"circular_mean({texts[1]}{weight})"
        if self._jet and ends[0] != "theta":
            centres = quote(self._jet["eta"]), quote(self._jet["phi"])
        stretch = f" * sin({centres[0]})" if ends[0] == "theta" else ""
        return found | {
            "u": f"{texts[0]} - {centres[0]}",
            "v": f"delta_phi({texts[1]}, {centres[1]}){stretch}",
        }

    def lines(self) -> list[str]:
        """The rest of the section `points`, and the sections after it."""
        angles, energy = self._angles(), quote(self._energy or "")
        others = {name: values for name, values in self._usable.items() if name not in self._axes}
        tamed = [_tamed(name, values) for name, values in list(others.items())[:MOST_FEATURES]]
        if angles:
            coordinates = ["u", "v"]
            features = ["asinh(u / 0.03)", "asinh(v / 0.03)", "log(hypot(u, v) + 0.003)", *tamed]
            if "point_eta" in angles:
                features.append(f"log(hypot({quote(self._axes[0])}, {quote(self._axes[1])}))")
        else:
            places = (
                self._axes
                or [
                    name
                    for name, values in others.items()
                    if values.dtype.kind == "f" and not _is_steep(values) and not looks_like_energy(name)
                ][:2]
            )
            coordinates = [f"{quote(name)} - mean({quote(name)})" for name in places]
            features = [*coordinates, *tamed]
        is_positive = self._energy and self._usable[self._energy].min() > 0
        if is_positive:
            features.append(f"log({energy} / sum({energy}))")
        lines = (
            ["  define:", *(f"    {name}: {as_yaml(text)}" for name, text in angles.items())]
            if angles
            else []
        )
        mark = "CHECK" if self._axes else "CHOOSE: no branch is named like an angle or a position"
        lines.append(f"  coordinates: {as_yaml(coordinates)}  # {mark}. Neighbours are found in these")
        lines += [
            "  features:  # CHECK: no generator truth here",
            *(f"    - {as_yaml(own)}" for own in features),
        ]
        if self._left_out:
            lines.append(
                f"  # Left out, since they look like truth or bookkeeping: {as_yaml(self._left_out[:30])}"
            )
        if angles and is_positive:
            lines.append(f"  pairs: {{energy: {as_yaml(energy)}, direction: [u, v]}}")
        lines += [f"  sort_by: {as_yaml(energy)}", "  max: 192"] if self._energy else []
        lines += self._event_features()
        # A signed input, such as an impact parameter, might have to change sign with the angles.
        is_signed = [
            values.dtype.kind == "f" and values.min() < 0 and len(np.unique(values)) > MOST_CATEGORIES
            for values in others.values()
        ]
        if angles and not any(is_signed):
            lines += [
                "training:",
                "  augment: {flip: [u, v]}  # CHECK: a mirror image must be of the same class",
            ]
        return lines

    def _event_features(self) -> list[str]:
        summed = [
            name
            for name, values in self._usable.items()
            if name == self._energy
            or (values.dtype.kind != "U" and _is_steep(values) and len(np.unique(values)) > MOST_CATEGORIES)
        ]
        features: list = [f"log1p(sum({quote(name)}))" for name in summed[:2]]
        if self._axes and words(self._axes[0])[-1] == "theta":
            features.append(f"sin(mean({quote(self._axes[0])}))")
        for word, name in self._jet.items():
            if word != "phi":
                features.append(f"log({quote(name)})" if looks_like_energy(name) else f"asinh({quote(name)})")
        return ["event_features:", *(f"  - {as_yaml(own)}" for own in features)] if features else []


def _is_kinematic(name: str) -> bool:
    return looks_like_energy(name) or words(name)[-1:] in (["eta"], ["phi"], ["m"], ["mass"])


def _varies(values: np.ndarray) -> bool:
    """Whether a branch is finite, varies, and fits a double; or is text with a few values."""
    if values.dtype.kind == "U":
        return 1 < len(np.unique(values)) <= MOST_CATEGORIES
    return bool(
        len(values)
        and np.isfinite(values).all()
        and values.min() < values.max()
        and np.abs(values.astype(float)).max() < 2**53
    )
