"""Fit the fusion to the outputs of heads that never saw the sample, and report its accuracy.

    scripts/run python -m benchmarks.parts.fit_fusion DIRECTORY

Run train_head.py first. This replaces tokag_ros/pipeline/fusion.json. Each data set is reported
with coefficients that were fitted on the other sets.
"""

import dataclasses
import json
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit

from benchmarks.parts import samples as data
from benchmarks.parts import trials as trial_data
from benchmarks.parts.trials import RankingTrial, Trial
from tokag_ros.core.settings import Settings
from tokag_ros.grounding import Grounder
from tokag_ros.pipeline import fusion
from tokag_ros.pipeline.fusion import FusionCoefficients
from tokag_ros.pipeline.types import FUSION_GRID_SHAPE, PartPrediction

# All values were chosen by hand.
CONFIDENCE_CUES = (
    *("bias", "naming", "head", "missing", "agreement", "focus", "body"),
    *("example", "has_example"),
)
EXPONENT_RIDGE, CUE_RIDGE = 0.003, 0.0005
LABEL_NOISE = 0.02  # added to a likelihood, which bounds the loss of an ambiguous label
UNSELECTED_WEIGHT = 0.25  # of a hypothesis that another one outscores
CELL_STRIDE = 4  # between the cells that normalize a heatmap in the fit
MASK_THRESHOLDS = (0.05, 0.1, 0.15, 0.2, 0.3)

Outcomes = list[tuple[Trial, list[PartPrediction]]]


def fit_ranking(trials: Sequence[RankingTrial]) -> dict[str, float]:
    """Maximize the posterior of the correct hypotheses, where some are correct and some not."""
    trials = [trial for trial in trials if len(set(trial.is_correct)) == 2]
    rows = [features for trial in trials for _, features in trial.candidates]
    names = sorted({name for features in rows for name in features})
    table = np.array([[features.get(name, 0.0) for name in names] for features in rows])
    groups = np.repeat(np.arange(len(trials)), [len(trial.candidates) for trial in trials])
    is_correct = np.concatenate([trial.is_correct for trial in trials])

    def compute_loss(values: np.ndarray) -> float:
        weights = np.exp(table @ values)
        ratios = np.bincount(groups, weights * is_correct) / np.bincount(groups, weights)
        return -np.log(ratios + LABEL_NOISE).mean() + CUE_RIDGE * values @ values

    return round_values(names, minimize(compute_loss, np.zeros(len(names))).x)


def fit_exponents(trials: Sequence[Trial]) -> list[dict[str, float]]:
    """Maximize the likelihood of the labelled cells, for hypotheses with a correct name."""
    rows = [
        (trial, features)
        for trial in trials
        for _, features in trial.features
        if features
        and trial.request != "proposed"
        and trial.sample.is_usable
        and trial.target[features.is_in_range].any()
    ]
    names = sorted({name for _, features in rows for name in features.log_maps})
    means, cells, is_in_range = [], [], []
    for trial, features in rows:
        zeros, target = np.zeros(FUSION_GRID_SHAPE, np.float16), trial.target * features.is_in_range
        maps = torch.from_numpy(np.stack([features.log_maps.get(name, zeros) for name in names]))
        maps, stride = maps.float(), CELL_STRIDE
        means.append(maps.flatten(1) @ torch.from_numpy(target.ravel() / target.sum()))
        cells.append(maps[:, ::stride, ::stride].flatten(1).clone())
        is_in_range.append(torch.from_numpy(features.is_in_range[::stride, ::stride].flatten()))
    means, cells, offsets = torch.stack(means), torch.stack(cells), torch.stack(is_in_range).log()
    reliabilities = torch.tensor([item.head_reliability for _, item in rows])
    fractions = torch.stack([reliabilities, 1 - reliabilities], 1)

    def compute_loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        exponents = torch.tensor(values, dtype=torch.float32, requires_grad=True)
        mixed = fractions @ exponents.view(2, -1)
        scores, mean_scores = (mixed[:, None] @ cells)[:, 0] + offsets, (mixed * means).sum(1)
        # The labelled cells join the normalizer, because the stride can miss a thin part.
        losses = torch.cat([scores, mean_scores[:, None]], 1).logsumexp(1) - mean_scores
        loss = losses.mean() + EXPONENT_RIDGE * exponents.square().sum()
        loss.backward()
        return loss.item(), exponents.grad.double().numpy()

    bounds = [(0, None)] * len(names) + [(0, 0 if "head" in name else None) for name in names]
    values = minimize(compute_loss, np.zeros(len(bounds)), jac=True, bounds=bounds, tol=1e-5).x
    return [round_values(names, row) for row in values.reshape(2, -1)]


def fit_confidence(outcomes: Outcomes, coefficients: FusionCoefficients) -> FusionCoefficients:
    """Return `coefficients` with a logistic regression for the confidence."""
    rows = []
    for trial, predictions in outcomes:
        scored = fusion.score_predictions(predictions, np.inf, coefficients)
        best = max(scored, key=lambda item: item.cues["naming"])
        for item in scored:
            weight = 1.0 if item is best else UNSELECTED_WEIGHT
            cues = [item.cues.get(name, 0.0) for name in CONFIDENCE_CUES]
            rows.append((trial.is_matching(item), weight, *cues))
    table = np.array(rows)

    def compute_loss(values: np.ndarray) -> float:
        likelihoods = expit((2 * table[:, 0] - 1) * (table[:, 2:] @ values))
        return -np.average(np.log(likelihoods), weights=table[:, 1]) + CUE_RIDGE * values @ values

    values = minimize(compute_loss, np.zeros(len(CONFIDENCE_CUES))).x
    return dataclasses.replace(coefficients, confidence=round_values(CONFIDENCE_CUES, values))


def fit_fusion(
    trials: Sequence[Trial], ranking: dict[str, float], settings: Settings
) -> tuple[FusionCoefficients, Outcomes]:
    coefficients = FusionCoefficients(*fit_exponents(trials), 0.0, ranking, {})
    labelled = [item for item in trials if (item.request, item.head) == ("labelled", "image")]

    def compute_mean_iou(threshold: float) -> float:
        candidate = dataclasses.replace(coefficients, mask_threshold=threshold)
        masks = (trial.predict_parts(candidate, settings)[0].mask for trial in labelled)
        return np.mean(list(map(Trial.compute_iou, labelled, masks)))

    threshold = max(MASK_THRESHOLDS, key=compute_mean_iou)
    coefficients = dataclasses.replace(coefficients, mask_threshold=threshold)
    outcomes = [(trial, trial.predict_parts(coefficients, settings)) for trial in trials]
    return fit_confidence(outcomes, coefficients), outcomes


def round_values(names: Sequence[str], values: np.ndarray) -> dict[str, float]:
    return {name: round(float(value), 2) for name, value in zip(names, values, strict=True)}


def compute_calibration_error(confidences: np.ndarray, is_correct: np.ndarray) -> float:
    """Return the expected calibration error over five bins with equal counts."""
    bins = np.array_split((confidences - is_correct)[np.argsort(confidences)], 5)
    return sum(abs(errors.sum()) for errors in bins) / len(confidences)


def print_report(outcomes: Outcomes, coefficients: FusionCoefficients, threshold: float) -> None:
    refitted = {
        name: fit_confidence(
            [pair for pair in outcomes if pair[0].sample.dataset != name], coefficients
        )
        for name in {trial.sample.dataset for trial, _ in outcomes}
    }
    groups = defaultdict(list)
    for trial, predictions in outcomes:
        scored = fusion.score_predictions(predictions, np.inf, refitted[trial.sample.dataset])
        best = fusion.select_best_prediction(scored)
        row = trial.is_correct(best), trial.compute_iou(best.mask), best.confidence
        for name in (trial.sample.dataset, "all"):
            groups[trial.request, trial.head, name].append(row)
    print("request   head   set       count  peak   IoU  right wrong  calibration error")
    for (request, head, dataset), rows in sorted(groups.items()):
        is_correct, ious, confidences = np.transpose(rows)
        is_accepted = confidences >= threshold
        figures = is_correct, ious, is_accepted * is_correct, is_accepted * (1 - is_correct)
        figures = [*map(np.mean, figures), compute_calibration_error(confidences, is_correct)]
        text = "".join(f"{value:6.2f}" for value in figures)
        print(f"{request:10}{head:7}{dataset:10}{len(rows):5}{text}")


def main() -> None:
    directory = data.make_parser(__doc__).parse_args().directory
    grounder = Grounder.from_preset("cpu", part_head="", dtype="float32")
    builder = trial_data.TrialBuilder(directory, grounder)
    ranking = fit_ranking(list(builder.build_ranking_trials()))
    trials = list(builder.build_trials(ranking))
    coefficients, outcomes = fit_fusion(trials, ranking, grounder.settings)
    text = json.dumps(dataclasses.asdict(coefficients), indent=2)
    fusion.COEFFICIENTS_PATH.write_text(f"{text}\n")
    print_report(outcomes, coefficients, grounder.settings.min_confidence)


if __name__ == "__main__":
    main()
