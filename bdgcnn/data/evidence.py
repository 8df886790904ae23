"""Whether some consecutive rows are a run's own events, judged only by what chance cannot give.

docs/method.md states the rule. Here are its parts for copies: a cloud that is not tiny, and a series.
"""

import numpy as np

#: Minus the logarithm of the largest chance that counts as proof.
PROOF = 50.0
# The evidence of a cloud that the run saw just once. It is small, since new events hit such clouds about as
# often as they hit unknown ones: it takes 200 in a row.
EVIDENCE_OF_A_RARE_CLOUD = 0.25
# With this many separate series of copies, the run's events were shuffled with others.
FEWEST_SERIES_OF_A_SHUFFLE = 20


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
