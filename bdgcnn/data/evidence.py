"""Whether some consecutive rows are a run's own events, judged only by what chance cannot give.

docs/method.md states the rule. Its three parts are a cloud that is not tiny, a series of copies, and ids
under which the labels or the inputs go up and down as they did.
"""

import numpy as np
from scipy.special import bdtr

from bdgcnn.data.seen import SeenSample

#: Minus the logarithm of the largest chance that counts as proof.
PROOF = 50.0
# The evidence of a cloud that the run saw just once. It is small, since new events hit such clouds about as
# often as they hit unknown ones: it takes 200 in a row.
EVIDENCE_OF_A_RARE_CLOUD = 0.25
# With this many separate series of copies, the run's events were shuffled with others.
FEWEST_SERIES_OF_A_SHUFFLE = 20
LARGEST_CHANCE_OF_AGREEMENT = 1e-12
# An id may stand for both taus of an event, and for an event of each sample in which the ids start anew.
MOST_ROWS_OF_AN_ID = 16
LONGEST_PATTERN = 32
EVERY_STEP = slice(None)
# Below these shares of agreement, other events are among those that were digitised again.
LEAST_EQUAL_LABELS, LEAST_EQUAL_STEPS = 0.98, 0.9


def evidence_of(rows: np.ndarray, copies: np.ndarray, has_same_id: np.ndarray, recorded: int) -> np.ndarray:
    """[rows]: minus the logarithm of the chance that each would match the record, were it a new event.

    Args:
        rows, copies: the rows, and how many of the `recorded` ones have each one's cloud.
        has_same_id: [rows], whether one of those has its id too.
    """
    of_cloud = np.where(copies == 1, EVIDENCE_OF_A_RARE_CLOUD, 0.0)
    evidence = np.where(has_same_id, np.log(max(recorded, 1) / np.maximum(copies, 1)), of_cloud)
    # A cloud that recurs tells nothing new the second time.
    is_first = np.zeros(len(rows), bool)
    matched = np.flatnonzero(copies)
    is_first[matched[np.unique(rows["content_hash"][matched], return_index=True)[1]]] = True
    return np.where(rows["is_tiny"], evidence * is_first, PROOF) * (copies > 0)


def in_proven_series(
    matches: np.ndarray, breaks: np.ndarray, evidence: np.ndarray, recurs: np.ndarray
) -> tuple[np.ndarray, bool]:
    """[rows]: which of the `matches` lie in an unbroken series whose `evidence` adds up to a proof.

    It also says whether the series are so many that the run's events are shuffled with others.

    Args:
        breaks: [rows], those that end a series, since they would match if they were the run's.
        recurs: [rows], those whose tiny cloud the run saw several times. Beside a break, such a row may as
            well belong to the other side.
    """
    series = np.cumsum(breaks)
    is_proven = np.bincount(series, evidence * matches) >= PROOF
    of_anchors = np.where(matches & ~recurs, series, np.nan)
    has_begun = (np.fmax.accumulate(of_anchors) == series) | (series == 0)
    goes_on = (np.fmin.accumulate(of_anchors[::-1])[::-1] == series) | (series == series[-1])
    found = matches & is_proven[series] & has_begun & goes_on
    return found, bool(is_proven.sum() >= FEWEST_SERIES_OF_A_SHUFFLE)


def _steps_alike(
    then: np.ndarray, now: np.ndarray, comparable: np.ndarray | slice = EVERY_STEP
) -> tuple[int, int]:
    """From each row to the next: how often the two columns step the same way, and how often both step.

    For independent events either way is as likely, whatever their distributions. A step counts from the
    median step, so that two files which are both sorted do not agree.
    """
    steps = np.diff(np.array([then, now], float))[:, comparable]
    signs = np.sign(steps - np.median(steps, axis=1, keepdims=True)).prod(axis=0) if steps.size else steps
    return int((signs > 0).sum()), int((signs != 0).sum())


def _is_beyond_chance(alike: int, steps: int) -> bool:
    # Successive steps share a row, which adds up to a quarter to the variance; so only three in four count.
    unlike = min(alike, steps - alike)
    return bool(bdtr(np.ceil(0.75 * unlike), int(0.75 * steps), 0.5) < LARGEST_CHANCE_OF_AGREEMENT)


def _has_pattern(labels: np.ndarray) -> bool:
    """A particle gun that takes the channels in turn gives every sample the same label for each id."""
    shares = np.unique(labels, return_counts=True)[1] / len(labels)
    comes_in_blocks = (np.diff(labels) != 0).mean() < 0.75 * (1 - np.square(shares).sum())
    return bool(comes_in_blocks) or any(
        _is_beyond_chance(*_steps_alike(labels[lag:], labels[:-lag])) for lag in range(2, LONGEST_PATTERN + 1)
    )


def digitised_again(seen: SeenSample, rows: np.ndarray, has_labels: bool) -> tuple[bool, bool]:
    """Whether `rows`, with ids of the sample `seen` but other clouds, are its events; and whether all are.

    Their channels are true ones only with `has_labels`.
    """
    assert seen.channels is not None
    assert seen.outlines is not None
    rows = rows[np.sort(np.unique(rows["split_hash"], return_index=True)[1])]
    first, count = seen.by_id.find(rows["split_hash"])
    has_equal_label = np.zeros(len(rows), bool)
    is_proven, best_share = False, 0.0
    for nth in range(min(count.max(initial=0), MOST_ROWS_OF_AN_ID)):
        now, then = rows[count > nth], seen.by_id.rows(first[count > nth] + nth)
        labels = seen.channels[then]
        has_equal_label[count > nth] |= labels == now["channel"]
        if has_labels and _is_beyond_chance(*_steps_alike(labels, now["channel"])):
            is_proven |= not _has_pattern(labels)
        # Within one channel, so that labels in a pattern cannot make the inputs agree.
        order = np.argsort(labels, kind="stable")
        alike, steps = _steps_alike(
            seen.outlines[then][order], now["outline"][order], np.diff(labels[order]) == 0
        )
        if _is_beyond_chance(alike, steps):
            is_proven, best_share = True, max(best_share, alike / steps)
    labels_agree = has_labels and len(rows) > 0 and has_equal_label.mean() >= LEAST_EQUAL_LABELS
    return is_proven, labels_agree or best_share >= LEAST_EQUAL_STEPS
