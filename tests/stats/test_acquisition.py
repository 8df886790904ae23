import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from bdgcnn.stats.acquisition import choose


@given(st.integers(0, 999), st.integers(1, 70))
def test_the_lazy_choice_is_the_plain_greedy_one(seed, count):
    random = np.random.default_rng(seed)
    information, places = random.random(60), random.normal(size=(60, 3))
    novelty, gains, expected = 1 - np.exp(-cdist(places, places, "sqeuclidean") / 0.8**2), information, []
    for _ in range(min(count, 60)):
        expected.append((best := int(gains.argmax()), pytest.approx(gains[best])))
        gains = np.minimum(gains, information * novelty[best])
    assert list(zip(*choose(information, places, count, 0.8), strict=True)) == expected
