"""The prompts for the VLM, and one request's queries to it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokag_ros.core.errors import SettingError
from tokag_ros.core.request import Query
from tokag_ros.core.result import Explanation
from tokag_ros.core.settings import Settings
from tokag_ros.models.vlm.decoding import Answer, Prompt
from tokag_ros.pipeline import tokag
from tokag_ros.pipeline.types import InstanceCrop, StageTimer, TokenAttention, make_not_found_error

if TYPE_CHECKING:
    from tokag_ros.models.vlm.engine import Engine

_T = TypeVar("_T")

# The two most frequent forms of Qwen3-VL's answers (the paper's Table S6), split at the part name.
ANSWER_TEMPLATES = (
    ("The part of the {object} used for '{action}' is the", "."),
    ("The", " of the {object} is used for '{action}'."),
)


@dataclass(frozen=True, eq=False)
class AnswerCache:
    """The VLM's outputs for one image. Each answer has an attention map for each of `variants`."""

    variants: Sequence[Settings]
    outputs: dict[Hashable, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class VlmSession:
    """Runs each prompt once for each crop. The engine's KV cache holds only the latest crop."""

    engine: Engine
    settings: Settings
    timer: StageTimer
    cache: AnswerCache

    def prefill_crop(self, instance: InstanceCrop) -> None:
        with self.timer.measure_stage("image"):
            size_px, system_prompt = instance.vlm_size_px, self.settings.system_prompt
            self.engine.prefill_image(instance.rgb, size_px, system_prompt)

    def generate_open_ended_answer(self, instance: InstanceCrop, query: Query) -> TokenAttention:
        """Generate an unconstrained answer to each question, as in the paper."""
        is_one_token = all(variant.token_selection == "first" for variant in self.cache.variants)
        max_new_tokens = 1 if is_one_token else self.settings.max_new_tokens
        prompts = make_open_ended_prompts(query, self.settings, max_new_tokens)
        return self._select_token(instance, query, self._generate_answers(instance, prompts), 0)

    def compute_teacher_forced_attention(
        self, instance: InstanceCrop, query: Query, part_names: Sequence[str]
    ) -> dict[str, TokenAttention]:
        """Force the answer "The NAME" for each of `part_names`, all in one forward pass."""
        questions = [query.format_template(question) for question in self.settings.questions]
        prompts = tuple(
            Prompt(question, 0, forced_prefix=f"The {name}")
            for name in part_names
            for question in questions
        )
        answers, count = self._generate_answers(instance, prompts), len(questions)
        return {
            # The first token, "The", is the same for every name.
            name: self._select_token(instance, query, answers[index * count :][:count], 1)
            for index, name in enumerate(part_names)
        }

    def compute_yes_logit(self, instance: InstanceCrop, question: str) -> float:
        """Return the logit of "Yes" minus that of "No", as the answer to `question`."""

        def compute_logit() -> float:
            template = self.engine.get_chat_template(self.settings.system_prompt)
            texts = [template.encode_question(question)]
            (scores,) = self.engine.predict_next_token(texts, text_only=False)
            yes_id, no_id = (template.encode_answer(word)[0] for word in ("Yes", "No"))
            return float(scores[yes_id] - scores[no_id])

        return self._get_cached(instance, question, compute_logit)

    def _generate_answers(
        self, instance: InstanceCrop, prompts: tuple[Prompt, ...]
    ) -> list[Answer]:
        return self._get_cached(
            instance,
            prompts,
            lambda: self.engine.generate_answers(
                prompts,
                compute_head_weights(self.engine, self.cache.variants),
                use_history=self.settings.draft_from_history,
                between_steps=self.timer.raise_if_cancelled,
            ),
        )

    def _get_cached(
        self, instance: InstanceCrop, prompt: Hashable, compute: Callable[[], _T]
    ) -> _T:
        key = instance.crop, instance.vlm_size_px, self.settings.system_prompt, prompt
        if key not in self.cache.outputs:
            self.prefill_crop(instance)
            with self.timer.measure_stage("answer"):
                self.cache.outputs[key] = compute()
        output: _T = self.cache.outputs[key]
        return output

    def _select_token(
        self, instance: InstanceCrop, query: Query, answers: Sequence[Answer], start_index: int
    ) -> TokenAttention:
        """Select among each answer's tokens from `start_index` on, and average their attention."""
        settings = self.settings
        all_maps = [
            answer.attention_maps[self.cache.variants.index(settings)] for answer in answers
        ]
        mask = instance.resize_mask(all_maps[0].shape[1:], settings.mask_threshold)
        if not mask.any():
            raise make_not_found_error(query.object, instance.score)
        all_scores = [tokag.score_tokens(maps, mask) for maps in all_maps]
        selection = settings.token_selection, settings.top_k
        all_indices = [
            np.add(tokag.select_tokens(scores[start_index:], *selection), start_index)
            for scores in all_scores
        ]
        attention = np.mean(
            [maps[indices].mean(0) for maps, indices in zip(all_maps, all_indices, strict=True)], 0
        )
        first = answers[0]
        explanation = Explanation(
            instance.crop, first.tokens, all_maps[0], all_scores[0], first.accepted_draft_count
        )
        return TokenAttention(first.text, int(all_indices[0][0]), attention, explanation)


def make_open_ended_prompts(
    query: Query, settings: Settings, max_new_tokens: int
) -> tuple[Prompt, ...]:
    """Return a prompt for each of `settings.questions`, with templates for speculative decoding."""
    templates = tuple(tuple(map(query.format_template, pieces)) for pieces in ANSWER_TEMPLATES)
    verb, separator, particles = query.action.partition(" ")
    gerund = f"{verb.removesuffix('e')}ing{separator}{particles}"
    query_values = (f" {query.object}", f" {gerund}", f" {query.action}", query.action)
    return tuple(
        Prompt(
            query.format_template(question),
            max_new_tokens,
            templates=templates,
            query_values=query_values,
        )
        for question in settings.questions
    )


def compute_head_weights(engine: Engine, variants: Sequence[Settings]) -> NDArray[np.float32]:
    """Return [variants, layers, heads], with 1 for each attention head that a variant sums.

    Raises `SettingError` if `layers` or `heads` has an index that the VLM lacks.
    """
    weights = [
        np.outer(
            _compute_index_mask(settings, "layers", engine.layer_count),
            _compute_index_mask(settings, "heads", engine.head_count),
        )
        for settings in variants
    ]
    return np.array(weights, np.float32)


def _compute_index_mask(settings: Settings, name: str, count: int) -> list[bool]:
    ranges = settings.parse_index_ranges(name, count)
    if (last := max(indices[-1] for indices in ranges)) >= count:
        raise SettingError(f"{name} names {last}, but the VLM's {name} are 0 to {count - 1}")
    return [any(index in indices for indices in ranges) for index in range(count)]
