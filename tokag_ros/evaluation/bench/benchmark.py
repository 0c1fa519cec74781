"""Times the authors' procedure, stock `generate` and the presets, side by side."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TextIO

import torch

from tokag_ros.arrays import RgbImage
from tokag_ros.core.request import Query
from tokag_ros.evaluation.bench.cases import (
    CallResult,
    CaseTimer,
    count_flops,
    describe_hardware,
    generate_frames,
    make_depth_and_camera,
    measure_peak_flops_per_s,
)
from tokag_ros.evaluation.bench.cpu_preset import CPU_CASES, time_cpu_preset
from tokag_ros.evaluation.bench.stock_models import (
    StockSegmenter,
    StockVlm,
    make_stock_inputs,
    run_authors_procedure,
)
from tokag_ros.evaluation.bench.stub_models import (
    build_missing_models,
    install_stub_models,
    make_box_map,
)
from tokag_ros.grounding import Grounder, Settings
from tokag_ros.models.loading import choose_device, choose_dtype, release_memory
from tokag_ros.models.weights import locate_model
from tokag_ros.pipeline.presence import PRESENCE_QUESTION
from tokag_ros.pipeline.prompting import ANSWER_TEMPLATES

_ANSWER_TOKEN_COUNT = 20
_QUERY, _OTHER_QUERY = Query("drink with", "cup"), Query("hold", "cup")
# The mean forward pass count of a real answer to a new question, rounded up (benchmarks/drafts.py).
_REAL_PASS_COUNT = 7
_DEFAULT_CASES = ("default", "default-real-passes", "default-again")
_NEW_QUESTION_CASES = ("paper-no-draft", "paper-real-passes", "default", "default-real-passes")
_EXTRA_QUESTIONS = (  # cases 1 and 3 of the paper's table S1
    "Identify the exact part of the {object} that people use to '{action}'. "
    "Keep your response to one sentence.",
    "To '{action}', what part of the {object} do you need? Give me a one-sentence answer.",
)


class Benchmark:
    """Times `cases` with the setting `overrides`, and passes each one's report row to `on_row`."""

    def __init__(
        self,
        overrides: dict[str, Any],
        cases: Collection[str],
        repeats: int,
        on_row: Callable[[dict[str, Any]], None],
        profile_file: TextIO | None = None,
    ) -> None:
        self._user_overrides = overrides
        self._random_models: dict[str, str] = {}
        # These thresholds reject nothing, so every stage runs even on a random model's output.
        permissive_thresholds = {"min_confidence": 0.0, "min_presence": -100.0}
        self._overrides = {
            "max_new_tokens": _ANSWER_TOKEN_COUNT,
            **permissive_thresholds,
            **overrides,
        }
        paper = self._make_settings("paper")
        self._device, _ = choose_device(paper.device, {}, paper.dtype)
        self._timer = CaseTimer(cases, repeats, self._device, on_row, profile_file)
        self._frames = generate_frames()
        self._flop_count = 0

    def run(self) -> dict[str, Any]:
        report: dict[str, Any] = {"hardware": describe_hardware(self._device)}
        if set(self._timer.requested) - set(CPU_CASES):
            report |= self._time_paper_and_default()
            release_memory()
        report["cpu_preset"] = time_cpu_preset(self._timer, self._user_overrides)
        return {
            **report,
            "torch": torch.__version__,
            "random_weights": sorted(self._random_models),
            "repeats": self._timer.repeats,
            "rows": self._timer.rows,
        }

    def _time_paper_and_default(self) -> dict[str, Any]:
        paper, requested = self._make_settings("paper"), self._timer.requested
        texts = [paper.system_prompt, *paper.questions, *_EXTRA_QUESTIONS, PRESENCE_QUESTION]
        texts += [piece for template in ANSWER_TEMPLATES for piece in template]
        phrases = [
            query.format_template(text) for query in (_QUERY, _OTHER_QUERY) for text in texts
        ]
        with tempfile.TemporaryDirectory(prefix="tokag_bench_") as directory:
            # The models of `default` include those of `paper`.
            preset = "default" if set(_DEFAULT_CASES) & set(requested) else "paper"
            self._random_models = build_missing_models(
                self._make_settings(preset), phrases, Path(directory), self._device
            )
            paper = self._make_settings("paper")
            self._dtype = choose_dtype(paper.dtype, self._device, paper.vlm)
            weight_byte_count = sum(
                path.stat().st_size
                for name in (paper.vlm, paper.segmenter)
                for path in locate_model(name).glob("*.safetensors")
            )
            for time_cases in (self._time_authors, self._time_stock_generate, self._time_presets):
                release_memory()
                time_cases()
        peak_flops_per_s = measure_peak_flops_per_s(self._device, self._dtype)
        return {
            "dtype": str(self._dtype).removeprefix("torch."),
            "weights_on_disk_gb": weight_byte_count / 1e9,
            "matrix_tflops": peak_flops_per_s / 1e12,
            "floor_s": self._flop_count / peak_flops_per_s or None,
        }

    def _make_settings(self, preset: str) -> Settings:
        settings = Settings.from_preset(preset, **self._overrides)
        roles = self._random_models.keys() & settings.model_names
        return settings.replace(**{role: self._random_models[role] for role in roles})

    def _load_stock_vlm(self, attention: str) -> StockVlm:
        settings = self._make_settings("paper")
        vlm = StockVlm(settings.vlm, self._device, self._dtype, attention)
        vlm.model.generation_config.eos_token_id = None
        if self._device.type == "cpu":  # Only a GPU needs to warm up at the timed input shape.
            settings = settings.replace(min_image_size=256, max_image_size=256, max_new_tokens=2)
        warm_up_inputs = make_stock_inputs(vlm, next(self._frames), _QUERY, settings)
        vlm.generate(warm_up_inputs, settings.max_new_tokens)
        return vlm

    def _time_authors(self) -> None:
        if "authors" not in self._timer.requested:
            return
        settings = self._make_settings("paper")
        vlm = self._load_stock_vlm("eager")
        segmenter = StockSegmenter(settings.segmenter, self._device)

        def run_once(rgb: RgbImage) -> CallResult:
            probability = segmenter.compute_probability_map(rgb, _QUERY.object)
            if "segmenter" in self._random_models:
                probability = make_box_map(probability.shape)
            tokens = run_authors_procedure(vlm, rgb, probability, _QUERY, settings).tokens
            return CallResult(vlm.decode_tokens(tokens))

        repeats = 1 if self._device.type == "cpu" else self._timer.repeats
        self._timer.time_case("authors", run_once, self._frames, repeats=repeats)

    def _time_stock_generate(self) -> None:
        if "generate" not in self._timer.requested:
            return
        vlm, settings = self._load_stock_vlm("sdpa"), self._make_settings("paper")

        def run_once(rgb: RgbImage) -> CallResult:
            with count_flops(vlm.model) as flop_counts:
                inputs = make_stock_inputs(vlm, rgb, _QUERY, settings)
                tokens = vlm.generate(inputs, settings.max_new_tokens)
            self._flop_count = sum(flop_counts)
            return CallResult(vlm.decode_tokens(tokens))

        self._timer.time_case("generate", run_once, self._frames)

    def _time_presets(self) -> None:
        paper = self._make_settings("paper")
        default = self._make_settings("default")
        # With no draft accepted, each token takes one pass, and the last token's attention another.
        short_answer = {"max_new_tokens": min(_REAL_PASS_COUNT - 1, paper.max_new_tokens)}
        variants = {
            "paper-no-draft": paper,
            "paper-real-passes": paper.replace(**short_answer),
            "paper": paper,
            "paper-same-frame": paper,
            "paper-first-token": paper.replace(token_selection="first"),
            "paper-3-prompts": paper.replace(questions=(*paper.questions, *_EXTRA_QUESTIONS)),
            "default": default,
            "default-real-passes": default.replace(**short_answer),
            "default-again": default,
        }
        requested = {
            name: settings for name, settings in variants.items() if name in self._timer.requested
        }
        # Each preset gets its own Grounder, so that `paper` cannot use the models of `default`.
        grounder = None
        for name, settings in requested.items():
            if grounder is None or grounder.settings.preset != settings.preset:
                grounder = None
                release_memory()
                grounder = self._load_grounder(settings)
            self._time_preset(name, grounder.with_settings(settings))

    def _load_grounder(self, settings: Settings) -> Grounder:
        grounder = Grounder(settings)
        grounder.models.engine.model.generation_config.eos_token_id = None
        install_stub_models(grounder.models, self._random_models)
        grounder.warm_up()
        return grounder

    def _time_preset(self, name: str, grounder: Grounder) -> None:
        # The paper's procedure computes no pose, so its cases get no depth.
        geometry = make_depth_and_camera() if name in _DEFAULT_CASES else {}

        def run_once(
            rgb: RgbImage, query: Query = _QUERY, grounder: Grounder = grounder
        ) -> CallResult:
            result = grounder.ground(rgb, query.action, query.object, **geometry)
            if result.explanation is None:
                raise ValueError(f"the case {name} ended with no heatmap: {result.message}")
            tokens, drafted = result.explanation.tokens, result.explanation.drafted
            return CallResult(tokens, drafted, result.timings, result.position is not None)

        def prepare_call(rgb: RgbImage) -> None:
            if name == "paper-same-frame":
                run_once(rgb, _OTHER_QUERY)
            elif name in _NEW_QUESTION_CASES:
                grounder.models.clear_text_cache()

        if name not in _NEW_QUESTION_CASES:  # An untimed call fills the text caches.
            settings = grounder.settings
            if self._device.type == "cpu":  # On a GPU, another size would capture more graphs.
                settings = settings.replace(min_image_size=256, max_image_size=256)
            run_once(next(self._frames), grounder=grounder.with_settings(settings))
        self._timer.time_case(name, run_once, self._frames, prepare_call)
