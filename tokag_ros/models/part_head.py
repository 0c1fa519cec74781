"""The trained part head: from DINOv2's patches and SigLIP's embedding of a text to logits.

The text is a part's name or an action. The head reads no VLM, and is small enough to run on the
host. benchmarks/parts/train_head.py trains it.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from scipy.special import expit
from torch import Tensor, nn
from torch.nn import functional

from tokag_ros.arrays import FloatMap, Mask
from tokag_ros.geometry.masks import compute_distance_transform, downsample_map
from tokag_ros.models import ModelError

if TYPE_CHECKING:
    from tokag_ros.models.dino import DinoEncoder
    from tokag_ros.models.siglip import SiglipEncoder

BUILTIN = "builtin"  # the value of the setting `part_head` that selects `BUILTIN_PATH`
BUILTIN_PATH = Path(__file__).with_suffix(".safetensors")

# The architecture of one member of an ensemble. A change needs a new training.
PROJECTED_CHANNEL_COUNT = 128
_SHAPE_CHANNEL_COUNT, _HIDDEN_CHANNEL_COUNT, _QUERY_CHANNEL_COUNT = 5, 64, 32
_SHAPE_MEAN, _SHAPE_GAIN = 0.3, 6.0  # to the range of the projected patches
_KERNEL_TEMPERATURE = 0.06  # of the cosine between two texts' embeddings
_KERNEL_RIDGE = 0.05
_FINGERPRINT_LENGTH = 16  # weights of each encoder

_logger = logging.getLogger(__name__)

TextEncoder = Callable[[Sequence[str]], NDArray[np.float32]]  # to [texts, channels], of unit length


class HeadMap(NamedTuple):
    logits: FloatMap  # [rows, cols]: that each patch is on the part
    familiarity: float  # 1 for a training text, and near 0 for one whose logits mean nothing

    @property
    def reliability(self) -> float:
        """The weight of the map's shape, which is noise if the head sees the part nowhere."""
        return self.familiarity * float(expit(self.logits.max()))


class Vocabulary(nn.Module):
    """A learned query for each training text. Other texts get theirs by kernel ridge regression."""

    embeddings: Tensor  # [texts, SigLIP's channels]

    def __init__(self, texts: Sequence[str], embeddings: Tensor, channel_count: int) -> None:
        super().__init__()
        self.texts = list(texts)
        self.register_buffer("embeddings", embeddings.float())
        self.queries = nn.Parameter(0.1 * torch.randn(len(texts), channel_count))
        kernel = self._compute_kernel(self.embeddings) + _KERNEL_RIDGE * torch.eye(len(texts))
        self._inverse_kernel = torch.linalg.inv(kernel)

    def forward(self, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """Return the queries [N, channels] and familiarities [N] for the texts' `embeddings`."""
        kernel = self._compute_kernel(embeddings)
        weights = kernel @ self._inverse_kernel
        return weights @ self.queries, (weights * kernel).sum(1)

    @torch.inference_mode()
    def predict_maps(
        self, features: Tensor, texts: Sequence[str], encode_texts: TextEncoder
    ) -> list[HeadMap]:
        """Return a map for each of `texts`. `features` is an output of `PartHead.encode_instance`.

        `encode_texts` is called only for texts that are not among the training texts.
        """
        embeddings = dict(zip(self.texts, self.embeddings, strict=True))
        if unknown := [text for text in texts if text not in embeddings]:
            embeddings.update(zip(unknown, torch.from_numpy(encode_texts(unknown)), strict=True))
        queries, familiarities = self(torch.stack([embeddings[text] for text in texts]))
        logits = compute_logits(features, queries[None])[0]
        return list(map(HeadMap, logits.numpy(), familiarities.tolist()))

    def _compute_kernel(self, embeddings: Tensor) -> Tensor:
        cosines = (embeddings @ self.embeddings.T).clamp(max=1)
        return torch.exp((cosines - 1) / _KERNEL_TEMPERATURE)


class PartHead(nn.Module):
    """`buffers` holds the annotated tensors and each vocabulary's `embeddings`, as in `state_dict`.

    `texts` holds the training texts of the vocabularies `names` and `actions`. An ensemble is one
    head whose channels are those of all its members, as many as `patch_projection` implies.
    """

    fingerprint: Tensor  # `compute_fingerprint` of the encoders that it was trained on
    patch_mean: Tensor  # [DINOv2's channels]
    patch_projection: Tensor  # [DINOv2's channels, members * PROJECTED_CHANNEL_COUNT]

    def __init__(self, buffers: Mapping[str, Tensor], texts: Mapping[str, Sequence[str]]) -> None:
        super().__init__()
        for name in ("fingerprint", "patch_mean", "patch_projection"):
            self.register_buffer(name, buffers[name].float().contiguous())
        projected_count = self.patch_projection.shape[1]
        member_count = projected_count // PROJECTED_CHANNEL_COUNT
        width, query_count = (
            member_count * _HIDDEN_CHANNEL_COUNT,
            member_count * _QUERY_CHANNEL_COUNT,
        )
        self.input = nn.Linear(projected_count + _SHAPE_CHANNEL_COUNT, width)
        self.contrast = nn.Linear(width, width)
        self.context = nn.Conv2d(width, width, 5, padding=2, groups=width)
        self.mixer = nn.Linear(width, width)
        self.output = nn.Linear(width, query_count + 1)
        self.names = Vocabulary(texts["names"], buffers["names.embeddings"], query_count)
        self.actions = Vocabulary(texts["actions"], buffers["actions.embeddings"], query_count)

    def forward(self, inputs: Tensor) -> Tensor:
        """Map `inputs` [B, rows, cols, channels] to the features that `compute_logits` takes."""
        hidden = functional.gelu(self.input(inputs))
        # The difference from the instance's mean carries over to classes that it never saw.
        weights = (inputs[..., -_SHAPE_CHANNEL_COUNT, None] / _SHAPE_GAIN + _SHAPE_MEAN).relu()
        mean = (hidden * weights).sum((1, 2), keepdim=True) / weights.sum((1, 2), keepdim=True)
        hidden = hidden + self.contrast(hidden - mean)
        context = self.context(hidden.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        features: Tensor = self.output(hidden + functional.gelu(self.mixer(hidden + context)))
        return features

    @torch.inference_mode()
    def encode_instance(self, patches: NDArray[np.float32], mask: Mask) -> Tensor:
        """Return features [1, rows, cols, channels] for `patches` and the instance `mask`."""
        features: Tensor = self(self.build_inputs(patches, mask)[None])
        return features

    def build_inputs(self, patches: NDArray[np.float32], mask: Mask) -> Tensor:
        """Return `forward`'s input for `patches` [rows, cols, channels] and a finer `mask`."""
        appearance = (torch.from_numpy(patches) - self.patch_mean) @ self.patch_projection
        shape = [downsample_map(values, patches.shape[:2]) for values in _describe_shape(mask)]
        shape_channels = _SHAPE_GAIN * (torch.from_numpy(np.stack(shape, -1)) - _SHAPE_MEAN)
        return torch.cat([appearance, shape_channels], -1)


@torch.no_grad()
def merge_heads(members: Sequence[PartHead]) -> PartHead:
    """Return one head whose logits are the mean of those of `members`, which share their texts."""
    first, states = members[0], [member.state_dict() for member in members]
    state = dict(states[0])

    def collect_tensors(name: str) -> list[Tensor]:
        return [item[name] for item in states]

    for name in ("input.bias", "contrast.bias", "context.weight", "context.bias", "mixer.bias"):
        state[name] = torch.cat(collect_tensors(name))
    for name in ("contrast.weight", "mixer.weight"):
        state[name] = torch.block_diag(*collect_tensors(name))
    for name in ("names.queries", "actions.queries"):
        state[name] = torch.cat(collect_tensors(name), 1) / len(members)
    state["patch_projection"] = torch.cat(collect_tensors("patch_projection"), 1)
    # Each member reads its own projection, and all read the shape channels.
    inputs = [
        weight.split(PROJECTED_CHANNEL_COUNT, 1) for weight in collect_tensors("input.weight")
    ]
    appearance = torch.block_diag(*(pair[0] for pair in inputs))
    state["input.weight"] = torch.cat([appearance, torch.cat([pair[1] for pair in inputs])], 1)
    offsets = [(first.patch_mean - item.patch_mean) @ item.patch_projection for item in members]
    state["input.bias"] += appearance @ torch.cat(offsets)
    # The last output, the bias of the logits, is averaged.
    weights, biases = collect_tensors("output.weight"), torch.stack(collect_tensors("output.bias"))
    last_row = torch.cat([weight[-1:] for weight in weights], 1) / len(members)
    state["output.weight"] = torch.cat(
        [torch.block_diag(*(item[:-1] for item in weights)), last_row]
    )
    state["output.bias"] = torch.cat([biases[:, :-1].flatten(), biases[:, -1:].mean(0)])
    head = PartHead(state, {"names": first.names.texts, "actions": first.actions.texts})
    head.load_state_dict(state)
    return head


def compute_logits(features: Tensor, queries: Tensor) -> Tensor:
    """Return [B, N, rows, cols] for `queries` [B, N, channels]. The last feature is a bias."""
    return torch.einsum("bhwc,bnc->bnhw", features, functional.pad(queries, (0, 1), value=1.0))


def _describe_shape(mask: Mask) -> list[FloatMap]:
    """Return `mask`, the distance inside it, its thickness, the distance to it and to its centroid.

    Each map is scaled to about 0 to 1. `mask` must not be empty.
    """
    inside = compute_distance_transform(mask)
    inside /= inside.max()
    thickness = cv2.dilate(inside, np.ones((9, 9), np.uint8))
    outside = compute_distance_transform(~mask, has_border=False).clip(0, 16) / 16
    offsets = np.indices(mask.shape) - np.mean(np.nonzero(mask), 1)[:, None, None]
    squared_radii = np.square(offsets).sum(0)
    radii = np.sqrt(squared_radii / (squared_radii[mask].mean() + 1)).clip(0, 3) / 2
    return [np.asarray(values, np.float32) for values in (mask, inside, thickness, outside, radii)]


def compute_fingerprint(dino: DinoEncoder, siglip: SiglipEncoder) -> Tensor:
    """Return some weights of each encoder, which identify it under any name or directory."""
    weights = dino.model.embeddings.cls_token, siglip.model.text_model.final_layer_norm.weight
    samples = [values.detach().flatten()[:_FINGERPRINT_LENGTH] for values in weights]
    return torch.cat(samples).float().cpu()


def write_part_head(head: PartHead, path: Path) -> None:
    texts = {"names": head.names.texts, "actions": head.actions.texts}
    save_file(head.state_dict(), path, {"texts": json.dumps(texts)})


def read_part_head(path: Path) -> PartHead:
    """Raises `ModelError` if `path` is not a file that train_head.py wrote."""
    try:
        tensors = load_file(path)
        with safe_open(path, "pt") as file:
            head = PartHead(tensors, json.loads((file.metadata() or {})["texts"]))
        head.load_state_dict(tensors)
    except (OSError, SafetensorError, KeyError, RuntimeError, ValueError) as error:
        reason = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise ModelError(
            f"Cannot read part_head={str(path)!r} ({reason}). Set it to {BUILTIN!r}, to a file "
            "that benchmarks/parts/train_head.py wrote, or to the empty string."
        ) from error
    return head


def load_part_head(
    name: str, dino: DinoEncoder | None, siglip: SiglipEncoder | None
) -> PartHead | None:
    """Return the head for the setting `part_head`, or None if `name` is empty.

    With other encoders than those of its training, the built-in head is skipped with a warning,
    and any other head raises `ModelError`.
    """
    if not name:
        return None
    head = read_part_head(BUILTIN_PATH if name == BUILTIN else Path(name).expanduser())
    if dino and siglip:
        fingerprint = compute_fingerprint(dino, siglip)
        # The tolerance covers the rounding to bfloat16.
        if torch.allclose(fingerprint, head.fingerprint, rtol=0.01, atol=1e-5):
            return head
    message = f"part_head={name!r} was trained on other models than those of features and matcher"
    if name != BUILTIN:
        raise ModelError(f"{message}. Restore those two settings, or set part_head to ''.")
    _logger.warning("%s, so it is not used. Set part_head to '' to silence this.", message)
    return None
