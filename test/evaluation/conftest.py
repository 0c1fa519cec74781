import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def dataset_directory(tmp_path, monkeypatch):
    """Return a directory with two 40 x 20 images, masks of each half, and depth at 0.74 m.

    The result cache is redirected to an empty directory.
    """
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    directory = tmp_path / "set"
    (directory / "masks").mkdir(parents=True)
    for seed, name in enumerate(["a.png", "b.png"]):
        rgb = np.random.default_rng(seed).integers(256, size=(20, 40, 3), dtype=np.uint8)
        Image.fromarray(rgb).save(directory / name)
    left_mask = np.zeros((20, 40), np.uint8)
    left_mask[:, :20] = 255
    Image.fromarray(left_mask).save(directory / "masks/left.png")
    Image.fromarray(255 - left_mask).save(directory / "masks/right.png")
    Image.fromarray(np.full((20, 40), 740, np.uint16)).save(directory / "depth.png")
    return directory
