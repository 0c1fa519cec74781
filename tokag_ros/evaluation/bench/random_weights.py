"""Checkpoints of the real architectures with random weights, for benchmarks and tests."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers as tf

QWEN3_VL_2B_TEXT: dict[str, Any] = {
    "num_hidden_layers": 28,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
}
QWEN3_VL_2B_VISION: dict[str, Any] = {
    "depth": 24,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_heads": 16,
    "deepstack_visual_indexes": [5, 11, 17],
}
CLIPSEG_RD64: dict[str, Any] = {
    "vision_config": {"patch_size": 16},
    "extract_layers": [3, 6, 9],
    "reduce_dim": 64,
}


def make_chat_template(image: str) -> str:
    """Return the ChatML template of Qwen3-VL and InternVL3, in which `image` replaces an image."""
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for c in m.content %}"
        f"{{{{ {image!r} if c.type == 'image' else c.text }}}}"
        "{% endfor %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    )


def make_chat_tokenizer(phrases: Iterable[str], control_tokens: list[str]) -> Any:
    """Return a Qwen tokenizer with one token for each word of `phrases`."""
    tokenizer = tf.Qwen2Tokenizer().train_new_from_iterator(
        [*phrases, "system\nuser\nassistant\n"], vocab_size=2000, show_progress=False
    )
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", *control_tokens], special_tokens=True)
    return tokenizer


def build_qwen3_vl(
    phrases: Iterable[str],
    text: dict[str, Any],
    vision: dict[str, Any],
    dtype: torch.dtype,
    tied: bool = True,
) -> tuple[Any, Any]:
    """Return a Qwen3-VL model of the given shape, and its processor."""
    control_tokens = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    tokenizer = make_chat_tokenizer(phrases, control_tokens)
    start_id, end_id, image_id, video_id = tokenizer.convert_tokens_to_ids(control_tokens)
    pair_count = text["head_dim"] // 2
    spatial_count = pair_count * 5 // 16
    rope = {
        "rope_type": "default",
        "rope_theta": 5e6,
        "mrope_interleaved": True,
        "mrope_section": [pair_count - 2 * spatial_count, spatial_count, spatial_count],
    }
    config = tf.Qwen3VLConfig(
        text_config={"vocab_size": len(tokenizer), "rope_parameters": rope, **text},
        vision_config={"patch_size": 16, "out_hidden_size": text["hidden_size"], **vision},
        vision_start_token_id=start_id,
        vision_end_token_id=end_id,
        image_token_id=image_id,
        video_token_id=video_id,
        tie_word_embeddings=tied,
    )
    model = tf.AutoModelForImageTextToText.from_config(config, dtype=dtype)
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids("<|im_end|>")
    processor = tf.Qwen3VLProcessor(
        image_processor=tf.Qwen2VLImageProcessor(
            size={"shortest_edge": 256**2, "longest_edge": 4096**2},
            patch_size=16,
            image_mean=[0.5] * 3,
            image_std=[0.5] * 3,
        ),
        tokenizer=tokenizer,
        video_processor=tf.Qwen3VLVideoProcessor(),
        chat_template=make_chat_template("<|vision_start|><|image_pad|><|vision_end|>"),
    )
    return model, processor


def make_clip_tokenizer() -> tuple[Any, dict[str, int]]:
    """Return a CLIP tokenizer with one token per letter, and its special token ids."""
    letters = [chr(code) for code in range(33, 127)]
    word_ends = [f"{letter}</w>" for letter in letters]
    tokens = [*letters, *word_ends, "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = tf.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77)
    return tokenizer, {"bos_token_id": len(tokens) - 2, "eos_token_id": len(tokens) - 1}


def build_clipseg(text_config: dict[str, Any] | None = None, **shape: Any) -> tuple[Any, Any]:
    """Return a CLIPSeg model of the given shape, and its processor."""
    tokenizer, ids = make_clip_tokenizer()
    config = tf.CLIPSegConfig(
        text_config={**ids, **(text_config or {})}, use_complex_transposed_convolution=True, **shape
    )
    image_processor = tf.ViTImageProcessor(
        size={"height": 352, "width": 352},
        image_mean=[0.485, 0.456, 0.406],
        image_std=[0.229, 0.224, 0.225],
    )
    return tf.CLIPSegForImageSegmentation(config), tf.CLIPSegProcessor(image_processor, tokenizer)


def build_owlvit(**shape: Any) -> tuple[Any, Any]:
    """Return OWL-ViT and its processor. `shape` overrides the released layer sizes."""
    tokenizer, ids = make_clip_tokenizer()
    # With one token per letter, a caption needs more than the released model's 16 positions.
    text = {**shape, **ids, "max_position_embeddings": 77}
    width = shape.get("hidden_size", 512)
    config = tf.OwlViTConfig(text_config=text, vision_config=shape, projection_dim=width)
    processor = tf.OwlViTProcessor(tf.OwlViTImageProcessor(), tokenizer)
    return tf.OwlViTForObjectDetection(config), processor


def build_dinov2(**shape: Any) -> tuple[Any, Any]:
    small: dict[str, Any] = {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518}
    return tf.Dinov2Model(tf.Dinov2Config(**small | shape)), tf.BitImageProcessor()


def build_sam2(**shape: Any) -> tuple[Any, Any]:
    return tf.Sam2Model(tf.Sam2Config(**shape)), tf.Sam2ImageProcessor()


def build_siglip(**shape: Any) -> tuple[Any, Any]:
    tokenizer, ids = make_clip_tokenizer()
    tokenizer.add_tokens(["</s>"], special_tokens=True)
    config = tf.SiglipConfig(text_config={**shape, **ids}, vision_config=shape)
    return tf.SiglipModel(config), tf.SiglipProcessor(tf.SiglipImageProcessor(), tokenizer)


def save_checkpoint(directory: Path, model: Any, processor: Any) -> str:
    """Save a checkpoint in the Hugging Face layout, and return its path as a model name."""
    tf.logging.disable_progress_bar()
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return str(directory)
