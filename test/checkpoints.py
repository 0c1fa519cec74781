"""Small random checkpoints of the real architectures.

As a script, it writes a VLM and a segmenter into the directory that its argument names.
"""

import sys
from pathlib import Path

import torch
import transformers as tf

sys.path.append(str(Path(__file__).parents[1]))
from tokag_ros.evaluation.bench import random_weights
from tokag_ros.grounding import Settings

PHRASES = [Settings().system_prompt, *Settings().questions, "The part of the cup is the handle."]
SMALL_CONFIG = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
TEXT_CONFIG = {
    "num_hidden_layers": 3,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def rescale_weights(model):
    """Scale up the weights, whose initial scale gives uniform attention and a constant answer."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim == 2:
                weight.normal_(std=weight.shape[1] ** -0.5)
            if "language_model" in name and ("q_norm" in name or "q_proj" in name):
                weight.mul_(4)
    # Released checkpoints enable sampling, which greedy decoding must ignore.
    model.generation_config.update(do_sample=True, temperature=2.0, repetition_penalty=1.5)


def write_qwen3_vl(directory, **text_config):
    torch.manual_seed(0)
    vision_config = {
        "depth": 2,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_heads": 1,
        "deepstack_visual_indexes": [0, 1],
    }
    text_config = {**TEXT_CONFIG, "head_dim": 16, **text_config}
    model, processor = random_weights.build_qwen3_vl(
        PHRASES, text_config, vision_config, torch.float32, tied=False
    )
    rescale_weights(model)
    return random_weights.save_checkpoint(directory, model, processor)


def write_internvl(directory):
    torch.manual_seed(0)
    names = {
        "start_image_token": "<img>",
        "end_image_token": "</img>",
        "context_image_token": "<IMG_CONTEXT>",
        "video_token": "<video>",
    }
    random_weights.make_chat_tokenizer(PHRASES, list(names.values())).save_pretrained(directory)
    tokenizer = tf.AutoTokenizer.from_pretrained(directory, extra_special_tokens=names)
    config = tf.InternVLConfig(
        vision_config={**SMALL_CONFIG, "num_hidden_layers": 1},
        text_config={**TEXT_CONFIG, "model_type": "qwen2", "vocab_size": len(tokenizer)},
        image_token_id=tokenizer.context_image_token_id,
        tie_word_embeddings=False,
    )
    model = tf.InternVLForConditionalGeneration(config)
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids("<|im_end|>")
    rescale_weights(model)
    processor = tf.InternVLProcessor(
        tf.GotOcr2ImageProcessor(size={"height": 448, "width": 448}),
        tokenizer,
        tf.InternVLVideoProcessor(),
        chat_template=random_weights.make_chat_template("<IMG_CONTEXT>\n"),
    )
    return random_weights.save_checkpoint(directory, model, processor)


def write_clipseg(directory):
    torch.manual_seed(0)
    model, processor = random_weights.build_clipseg(
        text_config={**SMALL_CONFIG, "num_hidden_layers": 1},
        vision_config={**SMALL_CONFIG, "num_hidden_layers": 4, "patch_size": 16},
        extract_layers=[0, 1, 2],
        reduce_dim=16,
        projection_dim=16,
        decoder_intermediate_size=32,
    )
    # Spread the logits around the paper's threshold, so that the mask is neither empty nor full.
    noise = torch.randint(256, (3, 64, 64), dtype=torch.uint8)
    inputs = processor(text=["cup"], images=[noise], return_tensors="pt")
    output_layer = model.decoder.transposed_convolution[-1]
    with torch.no_grad():
        output_layer.weight.mul_(2 / model(**inputs).logits.std())
        output_layer.bias.sub_(model(**inputs).logits.mean() + 1.5)
    return random_weights.save_checkpoint(directory, model, processor)


def write_sam3(directory, video=False):
    torch.manual_seed(0)
    tokenizer, ids = random_weights.make_clip_tokenizer()
    backbone = {
        **SMALL_CONFIG,
        "model_type": "sam3_vit_model",
        "num_hidden_layers": 2,
        "image_size": 224,
        "window_size": 8,
        "global_attn_indexes": [1],
    }
    config = tf.Sam3Config(
        vision_config={"backbone_config": backbone, "fpn_hidden_size": 32},
        text_config={
            **SMALL_CONFIG,
            **ids,
            "num_hidden_layers": 1,
            "vocab_size": len(tokenizer),
            "max_position_embeddings": 32,
        },
        geometry_encoder_config={**SMALL_CONFIG, "num_layers": 1},
        detr_encoder_config={**SMALL_CONFIG, "num_layers": 1},
        detr_decoder_config={**SMALL_CONFIG, "num_layers": 1, "num_queries": 5},
        mask_decoder_config={"hidden_size": 32, "num_attention_heads": 2},
    )
    model = tf.Sam3Model(config)
    processor = tf.Sam3Processor(
        tf.Sam3ImageProcessor(size={"height": 224, "width": 224}), tokenizer
    )
    noise = torch.randint(256, (3, 64, 64), dtype=torch.uint8)
    inputs = processor(text="cup", images=noise, return_tensors="pt")
    output_layer = model.mask_decoder.semantic_projection
    with torch.no_grad():
        output_layer.weight.mul_(2 / model.eval()(**inputs).semantic_seg.std())
        output_layer.bias.sub_(model(**inputs).semantic_seg.mean() + 1.5)
    if video:  # as released: the detector inside the video model, with the video processor
        detector, model = model, tf.Sam3VideoModel(tf.Sam3VideoConfig(detector_config=config))
        model.detector_model = detector
        image_processor = processor.image_processor
        processor = tf.Sam3VideoProcessor(image_processor, tf.Sam2VideoVideoProcessor(), tokenizer)
    return random_weights.save_checkpoint(directory, model, processor)


def write_tiny_models(directory):
    return {
        "vlm": write_qwen3_vl(directory / "qwen3_vl"),
        "segmenter": write_clipseg(directory / "clipseg"),
    }


def write_auxiliary_models(directory):
    """Write the other four models of `default`, and return their directories by setting name."""
    torch.manual_seed(0)
    shape = {**SMALL_CONFIG, "num_hidden_layers": 1}
    widths = [8, 16, 32, 64]
    backbone = {
        "model_type": "sam2_hiera_det_model",
        "hidden_size": widths[0],
        "embed_dim_per_stage": widths,
        "num_attention_heads_per_stage": [1] * 4,
        "blocks_per_stage": [1, 1, 2, 1],
        "global_attention_blocks": [3],
    }
    sam_vision = {"backbone_config": backbone, "backbone_channel_list": widths[::-1]}
    models = {
        "open_segmenter": random_weights.build_owlvit(**shape),
        "features": random_weights.build_dinov2(**shape),
        "outliner": random_weights.build_sam2(
            vision_config={**sam_vision, "fpn_hidden_size": 64},
            prompt_encoder_config={"hidden_size": 64},
            mask_decoder_config={"hidden_size": 64, "mlp_dim": 64},
        ),
        "matcher": random_weights.build_siglip(**shape),
    }
    return {
        name: random_weights.save_checkpoint(directory / name, *objects)
        for name, objects in models.items()
    }


if __name__ == "__main__":
    print(write_tiny_models(Path(sys.argv[1])))
