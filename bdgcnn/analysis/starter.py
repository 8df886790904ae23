"""Drafting a config from a survey."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from bdgcnn.analysis.branches import SURE, Collection, Label, Survey, id_rank
from bdgcnn.analysis.starter_inputs import InputDraft, as_yaml, axes_of, named
from bdgcnn.errors import InputError
from bdgcnn.expressions import quote

# A rarer value might have no event in the training split.
FEWEST_EVENTS_PER_CHANNEL = 5
_SIMULATED = re.compile(r"^(gen|mc|lhe|particle)|contributions|collection\.", re.IGNORECASE)


def _index_into(points: Collection, objects: Collection) -> str | None:
    """The branch of the points that says which of the objects each belongs to, such as `tauIdx`."""
    stem = objects.prefix.lower()[:-1]
    pattern = re.compile(rf"{re.escape(stem)}_?(idx|index)")
    return next((name for name in points.values if pattern.fullmatch(points.leaf(name).lower())), None)


def _directions(collection: Collection) -> list[str]:
    return [name for word in ("eta", "phi") if (name := named(collection, word))]


def _belongs(points: Collection, owner: Collection | None, must_have_axes: bool) -> bool:
    """Whether these could be the points of a label that the collection `owner`, or else the entry, has."""
    if owner is None:
        return points.depth == 1
    if points.depth == 2:
        return len(points.sizes) == owner.sizes.sum() and (bool(axes_of(points)) or not must_have_axes)
    return points is not owner and bool(_index_into(points, owner))


def _pairing(survey: Survey) -> tuple[Label | None, Collection]:
    """The likeliest label that has points to go with it."""

    def drawbacks(part: Collection) -> tuple[bool, ...]:
        return part.sizes.max() < 2, not axes_of(part), bool(_SIMULATED.search(part.prefix))

    filled = sorted((part for part in survey.collections if part.sizes.sum() > 0), key=drawbacks)
    if not filled:
        raise InputError(f"{survey.tree.source} has no filled list branches, so there are no points.")
    for label in survey.labels:
        for points in filled:
            if _belongs(points, label.collection, must_have_axes=bool(axes_of(filled[0]))):
                return label, points
    # Failing that, jets or taus with whatever lies in a cone around them.
    for label in survey.labels:
        owner = label.collection
        is_jet = owner is not None and owner is not filled[0] and re.match("(?i)jet|tau", owner.prefix)
        if owner and is_jet and len(_directions(owner) + _directions(filled[0])) == 4:
            return label, filled[0]
    return None, filled[0]


def starter_config(survey: Survey, tree_names: Sequence[str]) -> str:
    """The YAML text of a first config, from the `survey` of one of a file's `tree_names`.

    The doubtful lines are marked CHECK, and what cannot be known CHOOSE.
    """
    label, points = _pairing(survey)
    single = [name for part in survey.collections if (part.sizes == 1).all() for name in part.values]
    ids = sorted(filter(id_rank, [*survey.scalars, *single]), key=id_rank)
    if not any(id_rank(name) == 3 for name in ids):
        ids = []  # a run number alone would put a whole run into one split
    lines = [
        "# A draft. Confirm the lines marked CHECK; docs/config.md explains every key.",
        f"output: {as_yaml('runs/' + survey.tree.source.path.stem)}",
        "data:",
        f"  files: {as_yaml([str(survey.tree.source)])}",
        f"  tree: {as_yaml(_tree_name(survey.tree.name, tree_names))}",
        f"  event_id: {as_yaml(ids)}",
        *_label_lines(survey, label),
    ]
    grouping = []
    if label and (owner := label.collection):
        # Not just the label, which data files lack.
        apart = owner.prefix and not (points.depth == 1 and points.prefix.startswith(owner.prefix))
        objects = [f"{owner.prefix}*"] if apart else list(owner.values)
        if points.depth == 1 and (index := _index_into(points, owner)):
            grouping = [f"  index: {as_yaml(index)}"]
        elif points.depth == 1:
            eta, phi, eta0, phi0 = map(quote, _directions(points) + _directions(owner))
            grouping = [
                f"  cut: {as_yaml(f'hypot({eta} - {eta0}, delta_phi({phi}, {phi0})) < 0.4')}  # CHECK"
            ]
        lines.append(f"  objects: {as_yaml(objects)}  # the branches with one value for each tau or jet")
    draft = InputDraft(survey, points, label)
    lines.append(f"  observers: {as_yaml(draft.observers)}  # the report is binned in these")
    lines += ["channels:  # CHECK: name them; a list of values merges several", *_channels(label)]
    lines += ["points:", *grouping, *draft.lines()]
    return "\n".join(lines) + "\n"


def _channels(label: Label | None) -> list[str]:
    if label is None:
        return ["  background: 0", "  signal: 1"]
    lines = []
    for at, (value, count) in enumerate(zip(label.values.tolist(), label.counts, strict=True)):
        is_name = isinstance(value, str) and re.fullmatch(r"[A-Za-z]\w{0,60}", value, re.ASCII)
        name = (
            as_yaml(value)
            if is_name
            else f"class_{at if isinstance(value, str) else str(value).replace('-', 'minus_')}"
        )
        line = f"{name}: {as_yaml(value)}  # {count:,} in this file"
        lines.append(f"  # {line}" if count < FEWEST_EVENTS_PER_CHANNEL else f"  {line}")
    return lines


def _label_lines(survey: Survey, label: Label | None) -> list[str]:
    """A label is filled in only if its name says that it is one, and no other's says so as well."""
    rivals = [
        own
        for own in survey.labels
        if label and own.score == label.score and own.collection is label.collection
    ]
    if label and label.score >= SURE and len(rivals) == 1:
        return [f"  label: {as_yaml(quote(label.name))}  # CHECK: it should be generator truth"]
    candidates = [
        f"  #   {as_yaml(quote(own.name))}: {as_yaml(own.values.tolist())}" for own in survey.labels[:20]
    ]
    note = (
        f"Below, the channels are those of {as_yaml(label.name)}. Candidates:"
        if label
        else "No branch looks like one."
    )
    return [f"  label: null  # CHOOSE. {note}", *candidates]


def _tree_name(name: str, all_names: Sequence[str]) -> str:
    """With a * for the number, if the sample is in numbered folders."""
    pattern = re.sub(r"\d+(?=[^/]*/)", "*", name)
    return pattern if sum(fnmatchcase(own, pattern) for own in all_names) > 1 else name
