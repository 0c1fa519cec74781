"""Qwen3-VL and CLIPSeg were released in transformers 4's file layout, which must keep loading."""

import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import skimage.data
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from tokag_ros.grounding import Grounder, Status


@contextlib.contextmanager
def edit_json(path):
    content = json.loads(path.read_text())
    yield content
    path.write_text(json.dumps(content))


@contextlib.contextmanager
def edit_weights(directory):
    path = directory / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    yield weights
    save_file(weights, path, metadata={"format": "pt"})


def write_bpe_files(directory):
    """Write vocab.json and merges.txt, and list the added tokens in tokenizer_config.json."""
    Tokenizer.from_file(str(directory / "tokenizer.json")).model.save(str(directory))
    added_tokens = json.loads((directory / "tokenizer.json").read_text())["added_tokens"]
    with edit_json(directory / "tokenizer_config.json") as config:
        del config["backend"]
        config["added_tokens_decoder"] = {token.pop("id"): token for token in added_tokens}


def pop_processor_config(directory):
    path = directory / "processor_config.json"
    config = json.loads(path.read_text())
    path.unlink()
    return config


def convert_qwen3_vl(directory):
    with edit_weights(directory) as weights:
        del weights["lm_head.weight"]
    with edit_json(directory / "config.json") as config:
        text_config = config["text_config"]
        config["tie_word_embeddings"] = text_config["tie_word_embeddings"] = True
        text_config["rope_scaling"] = text_config.pop("rope_parameters")
        text_config["rope_theta"] = text_config["rope_scaling"].pop("rope_theta")
        config["vision_config"].pop("rope_parameters", None)
        config["vision_config"]["model_type"] = "qwen3_vl"
    with edit_json(directory / "generation_config.json") as config:
        config["eos_token_id"] = [config["eos_token_id"], 0]
    template_path = directory / "chat_template.jinja"
    template = {"chat_template": template_path.read_text()}
    (directory / "chat_template.json").write_text(json.dumps(template))
    template_path.unlink()
    processor_config = pop_processor_config(directory)
    processor_config["image_processor"]["image_processor_type"] = "Qwen2VLImageProcessorFast"
    for prefix, key in (("", "image_processor"), ("video_", "video_processor")):
        config = {**processor_config[key], "processor_class": "Qwen3VLProcessor"}
        (directory / f"{prefix}preprocessor_config.json").write_text(json.dumps(config))
    write_bpe_files(directory)


def convert_clipseg(directory):
    with edit_weights(directory) as weights:
        for tower in ("text", "vision"):
            prefix = f"clip.{tower}_model.embeddings"
            position_count = len(weights[f"{prefix}.position_embedding.weight"])
            weights[f"{prefix}.position_ids"] = torch.arange(position_count)[None]
    with edit_json(directory / "config.json") as config:
        config["text_config"].update(bos_token_id=0, eos_token_id=2)
    config = pop_processor_config(directory)["image_processor"]
    del config["image_processor_type"]
    config.update(feature_extractor_type="ViTFeatureExtractor", size=config["size"]["height"])
    (directory / "preprocessor_config.json").write_text(json.dumps(config))
    write_bpe_files(directory)
    (directory / "tokenizer.json").unlink()


def ground_cup(models):
    grounder = Grounder.from_preset("paper", dtype="float32", max_new_tokens=8, **models)
    return grounder.ground(skimage.data.coffee(), "hold", "cup")


@pytest.mark.parametrize(
    ("setting", "convert"), [("vlm", convert_qwen3_vl), ("segmenter", convert_clipseg)]
)
def test_released_layout_gives_same_result_as_current_layout(
    tiny_models, tmp_path, setting, convert
):
    directory = Path(shutil.copytree(tiny_models[setting], tmp_path / "current"))
    if setting == "vlm":  # The converted checkpoint has tied embeddings.
        with edit_weights(directory) as weights:
            weights["lm_head.weight"] = weights["model.language_model.embed_tokens.weight"].clone()
    released_directory = Path(shutil.copytree(directory, tmp_path / "released"))
    convert(released_directory)

    expected = ground_cup({**tiny_models, setting: str(directory)})
    result = ground_cup({**tiny_models, setting: str(released_directory)})

    assert result.status == Status.OK
    assert result.explanation.tokens == expected.explanation.tokens
    assert result.object_score == expected.object_score
    np.testing.assert_array_equal(result.heatmap, expected.heatmap)
