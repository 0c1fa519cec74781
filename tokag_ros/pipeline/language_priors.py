"""Priors over part names, from a VLM's likelihoods of text without an image.

Every decision compares names with each other or with reference prompts, at a temperature that is
fitted to the VLM. It is therefore independent of the scale of the VLM's logits.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from tokag_ros.arrays import FloatArray
from tokag_ros.core.request import Query
from tokag_ros.models.vlm.decoding import Tokens
from tokag_ros.pipeline.answer_parsing import get_noun_stem
from tokag_ros.pipeline.types import BODY

if TYPE_CHECKING:
    from tokag_ros.models.vlm.engine import Engine

DEFAULT_NAME_COUNT = 10  # proposals, where `name_candidates` is 0

_Sentence = tuple[str, str]  # templates of a prefix, and of the suffix whose likelihood is scored

_CALIBRATION_QUESTION = "Describe an everyday scene."
_CALIBRATION_ANSWER = (
    "A woman walked into the kitchen and put her keys on the table. She opened the window, made a "
    "cup of tea, and sat down to read the newspaper. It was raining outside, so she decided to "
    "stay at home for the rest of the day."
)
_PARTS_QUESTION = "Describe the parts of a {object}."
_USAGE_QUESTION = "Describe how to use it."
_NAME_PREFIXES = (
    "The part of the {object} used to {action} is the",
    "You {action} the {object} by its",
    "To {action} the {object}, you touch the",
)
# A small VLM proposes an object's best-known part for any action. This direction corrects that.
_PURPOSE_SENTENCE = ("The {part} of the {object} is used to", " {action}")

_WHOLE_OBJECT_SENTENCES = (
    ("You {action} the object", " by its handle"),
    ("He wants to {action} the", " baby"),
    ("I {action} the stone", " in my hand"),
    ("Synonyms: {action},", " take"),
)
_WHOLE_OBJECT_REFERENCES = ("hold", "grasp", "pick", "bring")
_IN_PLACE_REFERENCES = ("cut", "push", "pull", "open")
_PREPOSITIONS = {"with", "on", "in", "into", "from", "through", "at"}

_GRIP_PREFIXES = (
    "Always hold a {object} by the",
    "You hold the {object} by its",
    "This {object} has a comfortable",
)
_CONVENTION_SENTENCE = ("Always hold a {object}", " by the {part}.")
_GRIP_REFERENCES = ("broom", "basket", "teapot")  # objects with a part that is made for holding
_PLAIN_REFERENCES = ("stone", "ball", "carton")


@dataclass(frozen=True)
class PriorParameters:
    """Weights of log-likelihoods. They were chosen on SmolVLM-256M and 500M together."""

    proposal_weight: float = 0.27  # weight of the name after each of `_NAME_PREFIXES`
    purpose_weight: float = 0.8  # weight of `_PURPOSE_SENTENCE`
    sentence_end_weight: float = 0.6  # weight of a full stop after the name; penalizes adjectives
    body_bias: float = 1.5  # added to the score of `BODY`, which the VLM seldom proposes
    # A handle's logit is slope * (score - midpoint). The score is normalized to 0 for
    # `_PLAIN_REFERENCES` and to 1 for `_GRIP_REFERENCES`.
    grip_slope: float = 7.9
    grip_midpoint: float = 0.55
    # Another part's logit is slope * (ratio - midpoint), with the log-likelihood ratio of its
    # `_CONVENTION_SENTENCE` to the most likely one of `_GRIP_REFERENCES`.
    convention_slope: float = 4.0
    convention_midpoint: float = 1.1
    convention_name_count: int = 3  # the most probable names after `_GRIP_PREFIXES`
    max_name_token_count: int = 4


_PARAMETERS = PriorParameters()


class PartName(NamedTuple):
    name: str
    prior: float  # the probability that the action uses this part, if it is visible


@dataclass(frozen=True)
class _GripReference:
    token: int  # the VLM's word for the part by which `_GRIP_REFERENCES` are held
    name: str
    plain_score: float  # mean log-probability of `token` for `_PLAIN_REFERENCES`
    grip_score: float  # mean log-probability of `token` for `_GRIP_REFERENCES`
    convention_score: float  # highest log-likelihood of their `_CONVENTION_SENTENCE`


def rank_part_names(engine: Engine, query: Query, count: int) -> list[PartName]:
    """Return names for the part that `query.action` uses, by descending prior.

    The VLM proposes up to `count` names. `BODY` is always in the result, whose priors sum to 1.
    """
    if engine.get_cached(is_whole_object_action, query.action):
        return engine.get_cached(_rank_graspable_parts, query.object)
    return _rank_by_purpose(engine, query, _propose_names(engine, query, count))


def cache_references(engine: Engine) -> None:
    """Fit the temperature and score the reference prompts, which all queries share."""
    engine.get_cached(_measure_grip_reference)
    for actions in (_WHOLE_OBJECT_REFERENCES, _IN_PLACE_REFERENCES):
        engine.get_cached(_score_whole_object_actions, actions)


def is_whole_object_action(engine: Engine, action: str) -> bool:
    """Return True for actions like "pick up" and "hand over", and False for "fill" or "sit on"."""
    words = action.split()
    if words[-1] in _PREPOSITIONS:  # the object is then an instrument or a location
        return False
    if words[0] in _WHOLE_OBJECT_REFERENCES + _IN_PLACE_REFERENCES:
        return words[0] in _WHOLE_OBJECT_REFERENCES
    score, positive_score, negative_score = (
        engine.get_cached(_score_whole_object_actions, actions)
        for actions in ((action,), _WHOLE_OBJECT_REFERENCES, _IN_PLACE_REFERENCES)
    )
    return score > (positive_score + negative_score) / 2


def is_same_part_selected(
    engine: Engine,
    object_name: str,
    action: str,
    other_action: str,
    count: int = DEFAULT_NAME_COUNT,
) -> bool:
    """Return whether `action` and `other_action` use the same part of `object_name`."""
    actions = action, other_action
    is_whole_object = [engine.get_cached(is_whole_object_action, item) for item in actions]
    if any(is_whole_object):
        return all(is_whole_object)
    first, second = (
        engine.get_cached(rank_part_names, Query(item, object_name), count)[0] for item in actions
    )
    # Teaching corrects the VLM, so an uncertain match must not extend it to another action.
    return first.name == second.name and first.prior * second.prior > 0.5


def _score_whole_object_actions(engine: Engine, actions: Sequence[str]) -> float:
    """Return the mean log-likelihood of `_WHOLE_OBJECT_SENTENCES` over `actions`."""
    sentences = [
        _format_sentence(sentence, Query(action, ""))
        for action in actions
        for sentence in _WHOLE_OBJECT_SENTENCES
    ]
    return float(_score_sentences(engine, _USAGE_QUESTION, sentences).mean())


def _rank_graspable_parts(engine: Engine, object_name: str) -> list[PartName]:
    """Rank the body, a part that is made for holding, and one that is held by convention.

    A wine glass's stem is held by convention, and a banana's is not.
    """
    query, reference = Query("hold", object_name), engine.get_cached(_measure_grip_reference)
    (scores,) = _predict_grip_tokens(engine, [object_name])
    grip_range = reference.grip_score - reference.plain_score
    fraction = (scores[reference.token] - reference.plain_score) / grip_range
    grip_logit = _PARAMETERS.grip_slope * (fraction - _PARAMETERS.grip_midpoint)
    logits = {reference.name: grip_logit, BODY: 0.0}
    names = [
        name
        for name in _list_best_words(engine, scores, DEFAULT_NAME_COUNT).values()
        if not (_is_echo(name, query) or any(_is_same_noun(name, other) for other in logits))
    ][: _PARAMETERS.convention_name_count]
    if sentences := [_format_sentence(_CONVENTION_SENTENCE, query, name) for name in names]:
        ratios = _score_sentences(engine, _USAGE_QUESTION, sentences) - reference.convention_score
        margin = ratios.max() - _PARAMETERS.convention_midpoint
        logits[names[ratios.argmax()]] = _PARAMETERS.convention_slope * margin
    parts = map(PartName, logits, softmax([*logits.values()]).tolist())
    return sorted(parts, key=lambda part: -part.prior)


def _measure_grip_reference(engine: Engine) -> _GripReference:
    grip_scores, plain_scores = (
        _predict_grip_tokens(engine, objects).mean(0)
        for objects in (_GRIP_REFERENCES, _PLAIN_REFERENCES)
    )
    # Maximize the log-probability for `_GRIP_REFERENCES` plus its gain over `_PLAIN_REFERENCES`.
    token = int((2 * grip_scores - plain_scores).argmax())
    name = engine.get_chat_template("").decode_tokens((token,), control_tokens=True).strip()
    sentences = [
        _format_sentence(_CONVENTION_SENTENCE, Query("hold", item), name)
        for item in _GRIP_REFERENCES
    ]
    convention_score = _score_sentences(engine, _USAGE_QUESTION, sentences).max()
    return _GripReference(token, name, plain_scores[token], grip_scores[token], convention_score)


def _predict_grip_tokens(engine: Engine, objects: Sequence[str]) -> FloatArray:
    """Return [objects, vocabulary]: log-probabilities, summed over `_GRIP_PREFIXES`."""
    texts = [
        _encode_chat(engine, _USAGE_QUESTION, Query("hold", item).format_template(prefix))
        for item in objects
        for prefix in _GRIP_PREFIXES
    ]
    log_probabilities = _predict_next_token(engine, texts)
    return np.asarray(log_probabilities.reshape(len(objects), len(_GRIP_PREFIXES), -1).sum(1))


def _list_best_words(engine: Engine, scores: FloatArray, count: int) -> dict[int, str]:
    """Return the text of up to `count` tokens that start a word, by descending `scores`."""
    template = engine.get_chat_template("")
    best_ids = np.argpartition(-scores, 2 * count)[: 2 * count]  # a full sort takes 10 ms
    words = [
        (token, template.decode_tokens((token,), control_tokens=True).strip())
        for token in best_ids[np.argsort(-scores[best_ids])].tolist()
    ]
    return dict([(token, text) for token, text in words if _is_word(text)][:count])


def _propose_names(engine: Engine, query: Query, count: int) -> dict[str, float]:
    """Return the score of `BODY`, and of up to `count` words that continue `_NAME_PREFIXES`."""
    template = engine.get_chat_template("")

    def decode_tokens(tokens: Tokens) -> str:
        return template.decode_tokens(tokens, control_tokens=True)

    question = query.format_template(_PARTS_QUESTION)
    texts = [_encode_chat(engine, question, query.format_template(item)) for item in _NAME_PREFIXES]
    log_probabilities = _predict_next_token(engine, texts)
    first_tokens = _list_best_words(engine, np.exp(log_probabilities).sum(0), count)
    words: list[Tokens] = [(token,) for token in first_tokens]
    body, stop_id = template.encode_text(f" {BODY}"), template.encode_text(".")[0]
    words = list(dict.fromkeys([*words, body]))
    scores: dict[str, float] = {}
    while words:  # a first token may be a prefix: "sp", then "out"
        next_log_probabilities = _predict_next_token(engine, [texts[0] + word for word in words])
        pending, words = words, []
        for word, distribution in zip(pending, next_log_probabilities, strict=True):
            next_id, name = int(distribution.argmax()), decode_tokens(word).strip()
            # The suffix must be more likely than all other continuations together.
            is_dominant = distribution[next_id] > logsumexp(np.delete(distribution, next_id))
            is_prefix = word != body and is_dominant and _is_word(decode_tokens((next_id,)))
            if is_prefix and len(word) < _PARAMETERS.max_name_token_count:
                words.append((*word, next_id))
            elif name == BODY or not _is_echo(name, query):
                score = _PARAMETERS.proposal_weight * log_probabilities[:, word[0]].sum()
                scores.setdefault(
                    name, score + _PARAMETERS.sentence_end_weight * distribution[stop_id]
                )
    scores[BODY] += _PARAMETERS.body_bias
    return scores


def _rank_by_purpose(engine: Engine, query: Query, proposals: dict[str, float]) -> list[PartName]:
    """Add each name's `_PURPOSE_SENTENCE` to its score in `proposals`, and normalize."""
    names = sorted(proposals, key=lambda name: -proposals[name])
    sentences = [_format_sentence(_PURPOSE_SENTENCE, query, name) for name in names]
    purposes = _score_sentences(engine, query.format_template(_PARTS_QUESTION), sentences)
    priors = softmax([proposals[name] for name in names] + _PARAMETERS.purpose_weight * purposes)
    parts: list[PartName] = []
    for name in names:
        if name != BODY and any(_is_same_noun(name, part.name) for part in parts):
            continue
        is_same = np.array([_is_same_noun(name, other) for other in names])
        parts.append(PartName(name, float(priors[is_same].sum())))
    return sorted(parts, key=lambda part: -part.prior)


def _is_word(text: str) -> bool:
    return text.isalpha() and text.islower()


def _is_same_noun(first: str, second: str) -> bool:
    return get_noun_stem(first) == get_noun_stem(second)


def _is_echo(name: str, query: Query) -> bool:
    """Whether `name` repeats the question, as "opener" does for "open"."""
    verb = query.action.split()[0]
    return name in ("part", *query.object.split(), verb, f"{verb.removesuffix('e')}er")


def _format_sentence(sentence: _Sentence, query: Query, part: str = "") -> _Sentence:
    prefix, suffix = sentence
    return query.format_template(prefix, part), query.format_template(suffix, part)


def _encode_chat(engine: Engine, question: str, answer: str) -> Tokens:
    template = engine.get_chat_template("")
    return template.encode_text_only_question(question) + template.encode_answer(answer)


def _fit_temperature(engine: Engine) -> float:
    answer_length = len(engine.get_chat_template("").encode_answer(_CALIBRATION_ANSWER))
    text = _encode_chat(engine, _CALIBRATION_QUESTION, _CALIBRATION_ANSWER)
    return engine.fit_temperature(text, answer_length)


def _predict_next_token(engine: Engine, texts: Sequence[Tokens]) -> FloatArray:
    return engine.predict_next_token(texts, temperature=engine.get_cached(_fit_temperature))


def _score_sentences(engine: Engine, question: str, sentences: Sequence[_Sentence]) -> FloatArray:
    """Return [sentences]: each suffix's log-likelihood, in an answer to `question`."""
    suffixes = [engine.get_chat_template("").encode_text(suffix) for _, suffix in sentences]
    texts = [
        _encode_chat(engine, question, prefix) + suffix
        for (prefix, _), suffix in zip(sentences, suffixes, strict=True)
    ]
    temperature = engine.get_cached(_fit_temperature)
    return engine.compute_log_likelihoods(texts, list(map(len, suffixes)), temperature)
