"""Speculative greedy decoding: prompts, answers, and the draft tokens that are verified.

A draft changes the number of forward passes, never the answer. This module needs no torch.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Tokens = tuple[int, ...]

# 15 draft tokens and the last accepted token fill the smallest padded step, which has 16 tokens.
_MAX_DRAFT_LENGTH = 15
# The n-gram context length, in symbols. On real answers, a length of 3 needs 0.6 more forward
# passes per answer, and a length above 5 saves none.
_MAX_CONTEXT_LENGTH = 5
_MAX_ANSWER_COUNT = 512  # The n-gram counts are reset after this many distinct answers.

# A symbol is a token id, _START, _UNKNOWN, or _FIRST_VALUE minus an index in `query_values`.
_START, _UNKNOWN, _FIRST_VALUE = -1, -2, -3


@dataclass(frozen=True)
class Prompt:
    question: str
    max_new_tokens: int
    forced_prefix: str = ""  # the answer starts with this text, whatever the model predicts
    # Likely answers for the draft model, each split at the positions of its unknown words.
    templates: tuple[tuple[str, ...], ...] = ()
    # The query's words in this question, such as its object, in the same order for all questions.
    query_values: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Answer:
    ids: Tokens
    tokens: tuple[str, ...]
    text: str
    attention_maps: NDArray[np.float32]  # [selections, tokens, rows, cols] over the image
    accepted_draft_count: int


@dataclass
class DecodeSequence:
    """One question and its answer so far. Indices count from the question's first token."""

    question: Tokens
    answer: Tokens  # initially the forced prefix
    max_answer_length: int
    propose_draft: Callable[[Tokens], Tokens]  # returns a likely continuation of an answer
    stop_tokens: Collection[int]
    token_outputs: list[Any] = field(default_factory=list)  # one for each cached answer token
    cached_count: int = 0  # the number of question and answer tokens in the KV cache
    accepted_draft_count: int = 0

    @property
    def capacity(self) -> int:
        """The maximum number of KV cache slots that this sequence can fill."""
        return len(self.question) + self.max_answer_length

    @property
    def is_generation_finished(self) -> bool:
        """Whether the answer has ended. Its last token may still need a pass for its output."""
        is_stopped = bool(self.answer) and self.answer[-1] in self.stop_tokens
        return is_stopped or len(self.answer) >= self.max_answer_length

    @property
    def has_all_outputs(self) -> bool:
        """Whether the answer has ended, and `token_outputs` has an entry for each token."""
        return self.is_generation_finished and len(self.token_outputs) == len(self.answer)

    def propose_tokens(self) -> tuple[Tokens, int]:
        """Return the next pass's tokens, and the index of the first whose output is needed."""
        draft = () if self.is_generation_finished else self.propose_draft(self.answer)
        tokens = self.question + (self.answer + draft)[: self.max_answer_length]
        return tokens[self.cached_count :], max(len(self.question) - 1 - self.cached_count, 0)

    def accept_tokens(
        self, tokens: Tokens, predictions: Sequence[int], outputs: Sequence[Any]
    ) -> None:
        """Accept the longest prefix of the proposed `tokens` that greedy decoding would generate.

        `predictions` and `outputs` are the model's outputs for the last `len(outputs)` of `tokens`.
        """
        self.cached_count += len(tokens) - len(outputs)
        next_tokens = (*tokens[len(tokens) - len(outputs) + 1 :], None)
        for prediction, output, next_token in zip(predictions, outputs, next_tokens, strict=True):
            self.cached_count += 1
            if self.cached_count > len(self.question):
                self.token_outputs.append(output)
            if len(self.token_outputs) < len(self.answer):
                continue
            if self.is_generation_finished:
                return
            self.answer += (prediction,)
            if prediction != next_token:
                return
            self.accepted_draft_count += 1


class DraftModel:
    """An n-gram model of earlier answers, which carries over to questions about other objects.

    `query_values` are the token sequences that belong to one question, such as its object.
    Each counts as one symbol. A token that no earlier answer had, such as a new part's name, counts
    as the symbol for unknown.
    """

    def __init__(self) -> None:
        self._seen_answers: set[Tokens] = set()
        self._vocabulary: set[int] = set()
        self._next_symbol_counts: defaultdict[Tokens, Counter[int]] = defaultdict(Counter)

    def add_template(self, pieces: Sequence[Tokens], query_values: Sequence[Tokens]) -> None:
        """Count an answer that has an unknown word between each two of its `pieces`."""
        symbols = (_START, *_encode_query_values(pieces[0], query_values))
        for piece in pieces[1:]:
            symbols += (_UNKNOWN, *_encode_query_values(piece, query_values))
        self._vocabulary.update(symbols)
        self._add_symbols(symbols)

    def add_answer(self, answer: Tokens, query_values: Sequence[Tokens]) -> None:
        self._add_symbols((_START, *_encode_query_values(answer, query_values)))

    def clear(self) -> None:
        for collection in (self._seen_answers, self._vocabulary, self._next_symbol_counts):
            collection.clear()

    def propose_tokens(self, answer: Tokens, query_values: Sequence[Tokens]) -> Tokens:
        """Return the likeliest continuation of `answer`, which may be empty."""
        symbols = (_START, *_encode_query_values(answer, query_values))
        draft: list[int] = []
        while len(draft) < _MAX_DRAFT_LENGTH and (counts := self._find_counts(symbols)):
            symbols += (symbol := max(counts, key=counts.__getitem__),)
            value_index = _FIRST_VALUE - symbol
            if value_index >= len(query_values):
                break
            draft += [symbol] if symbol >= 0 else query_values[value_index]
        return tuple(draft[:_MAX_DRAFT_LENGTH])

    def _add_symbols(self, symbols: Tokens) -> None:
        if symbols in self._seen_answers:
            return  # A repeated answer would dominate the counts.
        if len(self._seen_answers) == _MAX_ANSWER_COUNT:
            self.clear()
        self._vocabulary.add(_START)
        masked_symbols = self._mask_unknown(symbols)
        for end, symbol in enumerate(symbols):
            for start in range(max(end - _MAX_CONTEXT_LENGTH, 0), end * (symbol != _UNKNOWN)):
                for context in {symbols[start:end], masked_symbols[start:end]}:
                    self._next_symbol_counts[context][symbol] += 1
        self._seen_answers.add(symbols)
        self._vocabulary.update(symbols)

    def _find_counts(self, symbols: Tokens) -> Counter[int] | None:
        """Return the counts of next symbols after the longest known suffix of `symbols`."""
        context = self._mask_unknown(symbols[-_MAX_CONTEXT_LENGTH:])
        suffixes = (context[start:] for start in range(len(context)))
        return next(
            (
                self._next_symbol_counts[suffix]
                for suffix in suffixes
                if suffix in self._next_symbol_counts
            ),
            None,
        )

    def _mask_unknown(self, symbols: Tokens) -> Tokens:
        return tuple(symbol if symbol in self._vocabulary else _UNKNOWN for symbol in symbols)


def _encode_query_values(tokens: Tokens, query_values: Sequence[Tokens]) -> Tokens:
    """Replace each occurrence of one of `query_values` in `tokens` by its symbol."""
    symbols, position = [], 0
    while position < len(tokens):
        symbol, length = tokens[position], 1
        for index, value in enumerate(query_values):
            if value and tokens[position : position + len(value)] == value:
                symbol, length = _FIRST_VALUE - index, len(value)
                break
        symbols.append(symbol)
        position += length
    return tuple(symbols)
