"""The matcher on random weights, whose text embeddings all lie close together."""

import checkpoints
import numpy as np
import skimage.data

from tokag_ros.grounding import Grounder
from tokag_ros.pipeline.presence import REFERENCE_NAMES


def test_name_contrast_is_finite_when_all_names_resemble_synonyms(tiny_models, tmp_path):
    refiners = checkpoints.write_auxiliary_models(tmp_path)
    matcher = Grounder.from_preset(device="cpu", **tiny_models, **refiners).models.matcher
    mask = np.ones((8, 8), bool)
    contrast = matcher.compute_name_contrast(skimage.data.coffee(), mask, "cup", REFERENCE_NAMES)
    assert np.isfinite(contrast)
