import pytest

from tokag_ros.grounding import Grounder


@pytest.fixture(scope="module")
def cpu():
    """The cpu preset on its released weights. It takes 3 GB, so each module frees it."""
    grounder = Grounder.from_preset("cpu")
    yield grounder
    grounder.close()
