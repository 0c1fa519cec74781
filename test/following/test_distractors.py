"""A tracked mug that is hidden temporarily, near an identical one."""

import pytest
from moving_scenes import find_violations, make_distractor_sequences


@pytest.mark.parametrize(("seed", "scenario"), list(enumerate(make_distractor_sequences(0))))
def test_hidden_target_is_lost_and_reacquired_without_switching_to_distractor(seed, scenario):
    sequence = make_distractor_sequences(seed)[scenario]
    assert min(frame.visible_fraction for frame in sequence) == 0
    assert not find_violations(sequence)
