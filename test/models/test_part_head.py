"""Loading the part head, and its outputs on random features."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tokag_ros.models import ModelError
from tokag_ros.models.part_head import (
    BUILTIN_PATH,
    PROJECTED_CHANNEL_COUNT,
    PartHead,
    load_part_head,
    merge_heads,
    read_part_head,
)

HEAD = read_part_head(BUILTIN_PATH)


def make_encoders(fingerprint):
    cls_token, weight = fingerprint.chunk(2)
    text_model = SimpleNamespace(final_layer_norm=SimpleNamespace(weight=weight))
    return (
        SimpleNamespace(model=SimpleNamespace(embeddings=SimpleNamespace(cls_token=cls_token))),
        SimpleNamespace(model=SimpleNamespace(text_model=text_model)),
    )


def test_builtin_head_is_at_most_5_mb():
    assert BUILTIN_PATH.stat().st_size <= 5e6


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_builtin_head_loads_with_the_encoders_of_its_training(dtype):
    assert load_part_head("builtin", *make_encoders(HEAD.fingerprint.to(dtype)))


def test_merged_head_gives_the_mean_logits_of_its_members():
    torch.manual_seed(0)
    embeddings = torch.nn.functional.normalize(torch.randn(2, 8))
    texts = {"names": ["lid", "rim"], "actions": ["open", "fill"]}
    members = [
        PartHead(
            {"fingerprint": torch.ones(1), "patch_mean": torch.randn(6)}
            | {"patch_projection": torch.randn(6, PROJECTED_CHANNEL_COUNT)}
            | {"names.embeddings": embeddings, "actions.embeddings": embeddings},
            texts,
        )
        for _ in range(3)
    ]
    patches, mask = torch.randn(7, 7, 6).numpy(), np.tri(28, dtype=bool)
    *logits, merged_logits = (
        head.actions.predict_maps(head.encode_instance(patches, mask), ["fill"], None)[0].logits
        for head in (*members, merge_heads(members))
    )
    assert merged_logits == pytest.approx(np.mean(logits, 0), abs=1e-4)


def test_empty_setting_loads_no_head():
    assert load_part_head("", *make_encoders(HEAD.fingerprint)) is None


@pytest.mark.parametrize("encoders", [make_encoders(torch.ones(32)), (None, None)])
def test_other_encoders_skip_builtin_head_and_reject_explicit_path(encoders, caplog):
    assert load_part_head("builtin", *encoders) is None
    assert "features and matcher" in caplog.text
    with pytest.raises(ModelError, match="features and matcher"):
        load_part_head(str(BUILTIN_PATH), *encoders)


@pytest.mark.parametrize("name", ["missing", "text", "other_tensors"])
def test_unreadable_file_raises_error_that_includes_its_path(name, tmp_path):
    (tmp_path / "text").write_text("not a checkpoint")
    save_file({"weight": torch.ones(1)}, tmp_path / "other_tensors")
    with pytest.raises(ModelError, match=f"part_head=.*{name}"):
        load_part_head(str(tmp_path / name), *make_encoders(HEAD.fingerprint))


def test_familiarity_is_high_for_known_name_and_zero_for_random_embedding():
    random = np.random.default_rng(0)
    patches, embeddings = (
        values / np.linalg.norm(values, axis=-1, keepdims=True)
        for values in (
            random.standard_normal(shape, np.float32) for shape in ((28, 28, 384), (1, 768))
        )
    )
    features = HEAD.encode_instance(patches, np.ones((112, 112), bool))
    known, unknown = HEAD.names.predict_maps(features, ["handle", "zzz"], lambda _: embeddings)
    assert known.logits.shape == (28, 28) and 0.9 < known.familiarity <= 1
    assert unknown.familiarity == pytest.approx(0, abs=1e-3)
