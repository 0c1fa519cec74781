"""Train the part head, and one head without each cross-validation fold for fit_fusion.py.

    scripts/run python -m benchmarks.parts.train_head DIRECTORY

It replaces tokag_ros/models/part_head.safetensors. Each head is an ensemble of one member that
trains on the samples, and one that also trains on augmented copies. The tabletop samples are not
trained on.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.parts import samples as data
from benchmarks.parts.samples import LABELS, Sample
from tokag_ros.geometry.masks import downsample_map
from tokag_ros.grounding import Grounder
from tokag_ros.models import part_head
from tokag_ros.models.part_head import PartHead
from tokag_ros.pipeline import language_priors
from tokag_ros.pipeline.types import BODY

# All values were chosen by hand.
STEP_COUNT, AUGMENTED_STEP_COUNT, BATCH_SIZE = 1000, 1500, 8
LEARNING_RATE, WEIGHT_DECAY, CHANNEL_DROPOUT = 6e-3, 0.05, 0.2
POSITIVE_COUNT, NEGATIVE_COUNT, ABSENT_COUNT = 2, 6, 4  # names for each sample of a batch
ABSENT_CELL_COUNT, ABSENCE_WEIGHT = 8, 1.0
MAX_SHIFT, CENTER = 0.7, slice(8, 20)  # the patches of `CENTER` give the mean appearance
WHOLE_OBJECT_ACTION = "hold"  # the text of every action that moves the whole object
BALANCE_EXPONENT = -0.4  # of the frequency of a sample's class and part, as its sampling weight
QUARTER_TURN_PROBABILITIES = (0.4, 0.25, 0.1, 0.25)  # of an augmented crop; doors stay upright
AUGMENTED_SIZES_PX = (96, 256)  # the range of an object's size in a robot's frame


def augment_sample(sample: Sample, grounder: Grounder, random: np.random.Generator) -> Sample:
    """Return `sample` mirrored, rotated, downscaled and recoloured. Its `rgb` is not updated."""
    turn_count = random.choice(4, p=QUARTER_TURN_PROBABILITIES) * (sample.dataset != "doors")
    instance = sample.instance
    rgb, probability, target = (
        np.ascontiguousarray(np.rot90(array[:, ::-1], turn_count))
        for array in (instance.rgb, instance.resize_probability(sample.target.shape), sample.target)
    )
    scale = min(1, random.uniform(*AUGMENTED_SIZES_PX) / max(target.shape))
    rgb = cv2.resize(rgb, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    patches = grounder.models.features.embed_patches(rgb[..., random.permutation(3)])
    instance = dataclasses.replace(instance, mask=probability >= probability.max() / 2)
    return dataclasses.replace(
        sample, instance=instance, patches=patches.astype(np.float16), target=target
    )


def get_names(sample: Sample) -> list[str]:
    """Return the labelled name of the part, and its synonyms."""
    synonyms = LABELS["synonyms"]
    key = f"{sample.object}: {sample.part}"
    return [sample.part, *synonyms.get(key, synonyms.get(sample.part, []))]


def get_presence_key(sample: Sample) -> tuple[str, str | bytes]:
    """A part that no sample with this key labels counts as absent. UMD labels every part."""
    return (
        sample.dataset,
        sample.instance.rgb.tobytes() if sample.dataset == "umd" else sample.object,
    )


def fit_projection(samples: Sequence[Sample]) -> dict[str, Tensor]:
    """Return the mean and the half-whitened principal components of patches, mostly on objects."""
    chosen = []
    for sample in samples:
        weights = torch.tensor(sample.instance.resize_probability(sample.patches.shape[:2])) + 0.1
        indices = torch.multinomial(weights.flatten(), 48)
        chosen.append(torch.from_numpy(sample.patches).flatten(0, 1)[indices].float())
    patches, count = torch.cat(chosen), part_head.PROJECTED_CHANNEL_COUNT
    variances, components = torch.linalg.eigh(patches.T.cov())
    deviations = variances[-count:].sqrt()
    projection = components[:, -count:] / (deviations * deviations.mean()).sqrt()
    return {"patch_mean": patches.mean(0), "patch_projection": projection}


def compute_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """`logits` is [B, positive, negative and absent texts, cells], and `targets` is [B, 1, cells].

    A label says nothing of other parts elsewhere, so negative names count only inside it. Absent
    names count at their highest cells.
    """
    positives, negatives, absents = logits.split(
        [POSITIVE_COUNT + 1, NEGATIVE_COUNT, ABSENT_COUNT], 1
    )
    entropy = functional.binary_cross_entropy_with_logits(positives, targets.expand_as(positives))
    probabilities = positives.sigmoid()
    dice = (2 * (probabilities * targets).sum(2) + 1) / ((probabilities + targets).sum(2) + 1)
    exclusion = (functional.softplus(negatives) * targets).sum(2) / targets.sum(2)
    absence = functional.softplus(absents.topk(ABSENT_CELL_COUNT).values)
    return 2 * entropy + 1 - dice.mean() + exclusion.mean() + ABSENCE_WEIGHT * absence.mean()


def train_head(samples: Sequence[Sample], grounder: Grounder, step_count: int) -> PartHead:
    torch.manual_seed(0)
    models = grounder.models
    sample_actions = [
        WHOLE_OBJECT_ACTION
        if models.engine.get_cached(language_priors.is_whole_object_action, item.action)
        else item.action
        for item in samples
    ]
    # The most frequent label comes first, so that the ranking prefers it to a synonym.
    labels = [name for name, _ in Counter(item.part for item in samples).most_common()]
    names = [*dict.fromkeys([*labels, *(name for item in samples for name in get_names(item))])]
    actions = sorted(set(sample_actions))
    texts = {"names": names, "actions": actions}
    buffers = {
        f"{key}.embeddings": torch.from_numpy(models.matcher.download_text_embeddings(values))
        for key, values in texts.items()
    }
    buffers["fingerprint"] = part_head.compute_fingerprint(models.features, models.matcher)
    head = PartHead(buffers | fit_projection(samples), texts)
    action_indices = torch.tensor([[actions.index(action)] for action in sample_actions])

    related_names = defaultdict(set)
    for sample in samples:
        related_names[sample.part].update(get_names(sample))
    is_positive = torch.tensor([[name in get_names(item) for name in names] for item in samples])
    is_label = torch.tensor([[name == item.part for name in names] for item in samples])
    is_negative = ~torch.tensor(
        [[name in related_names[item.part] for name in names] for item in samples]
    )
    positive_weights = is_positive.float() + 2 * is_label
    negative_weights = is_negative * is_positive.sum(0).sqrt()
    present_names = defaultdict(lambda: set(related_names[BODY]))
    for sample in samples:
        present_names[get_presence_key(sample)].update(related_names[sample.part])
    sample_names = [present_names[get_presence_key(item)] for item in samples]
    is_absent = torch.tensor([[name not in item for name in names] for item in sample_names])
    absent_weights = is_absent * (is_label.sum(0) + 1.0)
    counts = Counter((item.object_class, item.part) for item in samples)
    sample_weights = torch.tensor([counts[item.object_class, item.part] for item in samples])
    sample_weights = sample_weights**BALANCE_EXPONENT

    inputs, targets = [], []
    for sample in samples:
        patches = sample.patches.astype(np.float32)
        inputs.append(head.build_inputs(patches, sample.instance.compute_grid_mask()))
        coverage = downsample_map(sample.target.astype(np.float32), patches.shape[:2])
        targets.append(torch.from_numpy(coverage / coverage.max()))  # a thin part fills no patch
    inputs, targets = torch.stack(inputs), torch.stack(targets)
    means = inputs[:, CENTER, CENTER, : part_head.PROJECTED_CHANNEL_COUNT].mean((1, 2), True)

    optimizer = torch.optim.AdamW(head.parameters(), weight_decay=WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, LEARNING_RATE, step_count, pct_start=0.1
    )
    for step in range(step_count):
        indices = torch.multinomial(sample_weights, BATCH_SIZE)
        batch, target = inputs[indices], targets[indices]
        batch = batch * functional.dropout(torch.ones_like(batch[:, :1, :1]), CHANNEL_DROPOUT)
        # Shifting the mean appearance toward another sample's imitates an unseen class.
        shifts = means[torch.multinomial(sample_weights, BATCH_SIZE)] - means[indices]
        batch[..., : means.shape[-1]] += MAX_SHIFT * torch.rand(BATCH_SIZE, 1, 1, 1) * shifts
        if step % 2:
            batch, target = batch.flip(2), target.flip(2)
        positives = torch.multinomial(positive_weights[indices], POSITIVE_COUNT, replacement=True)
        negatives = torch.multinomial(negative_weights[indices], NEGATIVE_COUNT)
        absents = torch.multinomial(absent_weights[indices], ABSENT_COUNT)
        name_queries, action_queries = (
            vocabulary(vocabulary.embeddings)[0] for vocabulary in (head.names, head.actions)
        )
        queries = action_queries[action_indices[indices]], name_queries[positives]
        queries = torch.cat([*queries, name_queries[negatives], name_queries[absents]], 1)
        logits = part_head.compute_logits(head(batch), queries)
        optimizer.zero_grad()
        compute_loss(logits.flatten(2), target.flatten(1)[:, None]).backward()
        optimizer.step()
        schedule.step()
    return head


def main() -> None:
    directory = data.make_parser(__doc__).parse_args().directory
    torch.set_flush_denormal(True)
    grounder = Grounder.from_preset("cpu", part_head="", dtype="float32")
    samples = data.load_samples(directory, grounder)
    class_folds = data.assign_class_folds(samples)
    usable = [item for item in samples if item.dataset != "tabletop" and item.is_usable]
    random = np.random.default_rng(0)
    augmented = data.load_cached(
        directory / "cache" / "augmented.pickle",
        lambda: [augment_sample(item, grounder, random) for item in usable],
    )
    for fold in (*data.FOLDS, None):
        kept, kept_augmented = (
            [item for item in items if fold not in (item.split, class_folds[item.object_class])]
            for items in (usable, augmented)
        )
        members = [
            train_head(kept, grounder, STEP_COUNT),
            train_head(kept + kept_augmented, grounder, AUGMENTED_STEP_COUNT),
        ]
        path = directory / "cache" / f"{fold}.safetensors" if fold else part_head.BUILTIN_PATH
        part_head.write_part_head(part_head.merge_heads(members), path)
        print(f"{path}: trained on {len(kept)} samples", flush=True)


if __name__ == "__main__":
    main()
