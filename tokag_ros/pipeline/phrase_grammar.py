"""A recursive-descent parser for object phrases. It consumes every word or raises.

    phrase       = reference [IMAGE_PHRASE]
    location     = constraints {constraints} [IMAGE_PHRASE]
    reference    = {DETERMINER} {premodifier} name {postmodifier}
    premodifier  = ORDINAL | ORDERING | [NEGATION] colors | ADJECTIVE
    name         = TAUGHT_NAME | nominal ["of" [COLOR] nominal]
    nominal      = (COMPOUND | open-class word) {COMPOUND | open-class word}
    postmodifier = (COPULA | NEGATED_COPULA) colors | [COPULA] [ORDINAL] (position | constraints)
    position     = (LOCATIVE | "from") [DETERMINER] ORDERING ["side" | PORTION]
                 | ORDERING [VIEWPOINT]
    constraints  = constraint {"and" constraint}
    constraint   = LOCATIVE "the" ORDERING ["side" | PORTION] "of" reference
                 | {RELATION_PREFIX} (RELATION reference | "between" pair)
    pair         = reference "and" reference | ["the"] [PAIR_COUNT] plural reference
    colors       = [SHADE] COLOR [COLOR_SUFFIX] ["and" colors]

Terminals in capitals are in `lexicon`. An open-class word is one that is in no closed class and has
no inflection that compares, negates or starts a clause. It stays in the name, and `selection`
checks it against the image. A postmodifier belongs to the nearest name before it, except for the
supporting surface: in "the cup on the table next to the bowl", the cup is next to the bowl.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Collection, Mapping
from typing import NoReturn, TypeVar

from tokag_ros.core.errors import MAX_ANCHORS, MAX_RELATION_DEPTH, InvalidRequest
from tokag_ros.geometry.relations import Relation
from tokag_ros.pipeline import lexicon
from tokag_ros.pipeline.lexicon import Words
from tokag_ros.pipeline.morphology import (
    classify_word,
    has_suffix,
    is_past_participle,
    is_plural,
    make_singular,
    tokenize_phrase,
)
from tokag_ros.pipeline.object_reference import (
    ANY_OBJECT,
    SIDES_XY,
    ColorAttribute,
    ObjectReference,
    Ordering,
    Selector,
    SpatialConstraint,
    list_anchors,
)

_Value = TypeVar("_Value")

_SIDES = (Ordering.LEFT, Ordering.RIGHT, Ordering.TOP, Ordering.BOTTOM)
_DEPTH_ORDERINGS = (Ordering.NEAREST, Ordering.FARTHEST)
_PREPOSITIONS = lexicon.CLOSED_CLASSES["preposition"]
_DISTANCE_RELATIONS = {
    (Ordering.NEAREST, "to"): Relation.NEAREST_TO,
    (Ordering.FARTHEST, "from"): Relation.FARTHEST_FROM,
}
_SYNTAX_HELP = {
    "object": "Use a name, optionally with colours, one position or size, and relations, as in "
    "'the red mug left of the bowl'. Otherwise give a roi, or teach the object under this name.",
    "location": "Use a relation and an object, as in 'on the table', 'in the bowl', 'left of the "
    "mug' or 'between the cup and the box'.",
}


def parse_object_phrase(
    text: str, taught_names: Collection[str] = (), taught_anchor_names: Collection[str] = ()
) -> ObjectReference:
    """Parse lower-case `text`. A taught name is valid, whatever its words.

    `taught_names` apply to the target, and `taught_anchor_names` to the objects in relations.
    Raises `InvalidRequest` naming the first word that the grammar cannot account for.
    """
    if (name := strip_determiners(text)) in taught_names:
        return ObjectReference(name)
    parser = _Parser("object", text, taught_anchor_names)
    reference = parser.parse_reference(taught_names)
    parser.parse_end(reference.constraints)
    return reference


def parse_location(text: str, taught_names: Collection[str] = ()) -> tuple[SpatialConstraint, ...]:
    """Parse lower-case `text`, such as "left of the bowl", or raise `InvalidRequest`."""
    parser = _Parser("location", text, taught_names)
    constraints = parser.parse_location()
    parser.parse_end(constraints)
    return constraints


def is_surface(reference: ObjectReference) -> bool:
    """Return whether `reference` is the supporting surface: "table", but not "left table"."""
    return reference.name in lexicon.SURFACE_NAMES and reference == ObjectReference(reference.name)


def strip_determiners(text: str) -> str:
    """Return `text` without leading determiners, as a taught name is stored."""
    words = text.split()
    while len(words) > 1 and words[0] in lexicon.DETERMINERS:
        del words[0]
    return " ".join(words)


def is_bare_name(text: str) -> bool:
    """Return whether `text` parses as a name without attributes or a selector."""
    try:
        return parse_object_phrase(text) == ObjectReference(text)
    except InvalidRequest:
        return False


def find_distinguishing_words(name: str) -> list[str]:
    """Return the words of `name` that distinguish between instances of one kind.

    These are states ("empty cup"), numbers ("10 mm wrench") and hyphenated closed-class prefixes
    ("no-spill cup"). Other modifiers name the kind ("coffee mug").
    """
    tokens = tokenize_phrase(name.partition(" of ")[0])
    words = tuple(token.word for token in tokens)
    return [
        token.word
        for index, token in enumerate(tokens)
        if words[index : index + 2] not in lexicon.COMPOUNDS
        and (
            (token.word in lexicon.STATE_ADJECTIVES and token is not tokens[-1])
            or any(map(str.isdigit, token.word))
            or (token.word in lexicon.HYPHENATED_PREFIXES and token.has_hyphen_after)
        )
    ]


class _Parser:
    """Parses the request field `field_name`. Each reference is parsed by a copy of the parser."""

    def __init__(self, field_name: str, text: str, taught_anchor_names: Collection[str]) -> None:
        self._field_name, self._text = field_name, text
        self._taught_anchor_names = taught_anchor_names
        self._tokens = tokenize_phrase(text)
        self._words = tuple(token.word for token in self._tokens)
        self._index = 0
        self._depth = 0  # the number of relations that enclose the current reference
        self._start_reference(None)
        if not self._tokens:
            raise InvalidRequest(f"{field_name} {text!r} contains no word")

    def parse_reference(self, taught_names: Collection[str], depth: int = 0) -> ObjectReference:
        """Consume a reference, preferring the longest of `taught_names` as its name."""
        mentioned_names = [name for name in taught_names if name in self._text]
        for taught_name in (*sorted(mentioned_names, key=len, reverse=True), None):
            parser = copy.copy(self)
            parser._depth = depth
            try:
                reference = parser._parse_reference(taught_name)
                break
            except InvalidRequest:
                if taught_name is None:
                    raise
        self._index = parser._index
        return reference

    def parse_location(self) -> tuple[SpatialConstraint, ...]:
        while self._parse_constraints():
            pass
        if not self._constraints:
            self._reject_token(0, "does not start a relation")
        return tuple(self._constraints)

    def parse_end(self, constraints: tuple[SpatialConstraint, ...]) -> None:
        self._accept(lexicon.IMAGE_PHRASES)
        if self._index < len(self._words):
            self._reject_token(self._index, "follows the end of the phrase")
        if (count := len(list_anchors(constraints))) > MAX_ANCHORS:
            raise InvalidRequest(
                f"{self._field_name} {self._text!r} refers to {count} other objects; "
                f"the limit is {MAX_ANCHORS}"
            )

    def _start_reference(self, taught_name: str | None) -> None:
        self._taught_name = taught_name  # if set, the name must be exactly that
        self._adjectives: list[str] = []
        self._attributes: list[ColorAttribute] = []
        self._constraints: list[SpatialConstraint] = []
        self._ordering: Ordering | None = None
        self._ordinal: int | None = None  # zero-based
        self._ordinal_token_index = 0
        self._is_ordinal_bound = False  # to an ordering that gives the direction to count in

    def _parse_reference(self, taught_name: str | None) -> ObjectReference:
        self._start_reference(taught_name)
        if self._index == len(self._words):
            self._reject_token(self._index - 1, "must be followed by a name")
        while self._index < len(self._words) - 1 and self._accept_word(lexicon.DETERMINERS):
            pass
        while not self._is_at_lexical_name() and self._parse_premodifier():
            pass
        name = " ".join([*self._adjectives, self._parse_name()])
        if name in lexicon.GENERIC_NAMES and not taught_name:
            name = ANY_OBJECT
        takes_postmodifiers = not (self._depth and name in lexicon.SURFACE_NAMES)
        while takes_postmodifiers and not self._is_reference_end():
            self._parse_postmodifier()
        if self._ordinal is not None and not self._is_ordinal_bound:
            self._reject_token(
                self._ordinal_token_index, "needs a direction, as in 'from the left'"
            )
        selector = Selector(self._ordering, self._ordinal or 0) if self._ordering else None
        attributes = tuple(dict.fromkeys(self._attributes))
        return ObjectReference(name, attributes, selector, tuple(self._constraints))

    def _is_reference_end(self) -> bool:
        is_end = self._words[self._index : self._index + 1] in ((), ("and",))
        return is_end or bool(self._match(lexicon.IMAGE_PHRASES))

    def _parse_premodifier(self) -> bool:
        """Consume one premodifier. Returns False, consuming nothing, if the name starts here."""
        start = self._index
        if self._parse_ordinal():
            pass
        elif ordering := self._accept(lexicon.ORDERINGS, must_precede_name=True):
            takes_object = ordering in _DEPTH_ORDERINGS or self._words[start] in _PREPOSITIONS
            if takes_object and self._is_after_nominal_modifier(start):
                self._reject_token(start, "may start a relation")  # "glass nearest box"
            if self._depth and has_suffix(self._words[self._index], "ing"):
                self._reject_token(self._index, "may start a clause")  # "on the left facing me"
            self._set_ordering(ordering, start)
            # "Second largest" counts. "Second large" may mean the second of the large ones.
            self._is_ordinal_bound = start == self._ordinal_token_index + 1 and has_suffix(
                self._words[self._index - 1], "est", "most"
            )
        elif not self._parse_colors(is_premodifier=True):
            if self._taught_name or not self._accept_adjective():
                return False
            self._adjectives.append(self._words[start])
        if self._tokens[self._index - 1].has_hyphen_after and not self._match(lexicon.ORDERINGS):
            self._reject_token(self._index - 1, "modifies the word that it is hyphenated to")
        return True

    def _parse_ordinal(self) -> bool:
        start = self._index
        if self._ordinal is None and (ordinal := self._accept(lexicon.ORDINAL_INDICES)) is not None:
            self._ordinal, self._ordinal_token_index = ordinal, start
        return self._index > start

    def _accept_adjective(self) -> bool:
        token = self._tokens[self._index]
        is_adjective = token.word in lexicon.ADJECTIVES or (
            is_past_participle(token.word)
            and not self._classify_token(self._index, follows_noun=False)
        )
        if not is_adjective or token.has_hyphen_after or self._is_name_end(self._index + 1):
            return False
        self._index += 1
        return True

    def _parse_colors(self, *, is_premodifier: bool, is_negated: bool = False) -> bool:
        start = self._index
        if is_premodifier:
            is_negated = bool(self._accept(lexicon.NEGATIONS))
        shade = "" if is_negated else self._accept(lexicon.SHADES) or ""
        color = self._accept(lexicon.COLORS, must_precede_name=is_premodifier)
        if not color:
            self._index = start
            return False
        self._accept(lexicon.COLOR_SUFFIXES, must_precede_name=is_premodifier)
        self._attributes.append(ColorAttribute(color, is_negated, shade))
        # The scope of a negation over "and" is ambiguous, so that "and" stays unconsumed.
        if not is_negated and self._accept_word({"and"}):
            conjunction_index = self._index - 1
            if not self._parse_colors(is_premodifier=is_premodifier):
                if is_premodifier:
                    self._reject_token(conjunction_index, "must join two colours")
                self._index = conjunction_index
        return True

    def _parse_name(self) -> str:
        start = self._index
        if self._taught_name:
            if not self._accept(self._get_lexical_names()):
                self._reject_token(start, "does not start the taught name")
            return self._taught_name
        self._parse_nominal()
        if self._accept_word({"of"}):
            # A colour here describes the contents, which cannot be checked on the container.
            if not (self._is_at_lexical_name() or self._tokens[self._index].has_hyphen_after):
                self._accept(lexicon.COLORS, must_precede_name=True)
            if self._is_name_end(self._index):
                self._reject_token(self._words.index("of", start), "starts a relation")
            self._parse_nominal()
        if self._tokens[self._index - 1].has_hyphen_after:
            self._reject_token(self._index, "cannot be hyphenated to a name")
        return self._text[self._tokens[start].start : self._tokens[self._index - 1].end]

    def _parse_nominal(self) -> None:
        start = self._index
        while self._index < len(self._words):
            if not self._tokens[self._index].has_hyphen_before and self._accept(lexicon.COMPOUNDS):
                continue
            if self._index > start and self._measure_relation(self._index) > 1:
                return
            follows_noun = self._index > start or self._is_after_nominal_modifier(self._index)
            word_class = self._classify_token(self._index, follows_noun)
            if word_class and self._index > start:
                return
            if word_class:
                self._reject_token(start, f"({word_class}) cannot start a name")
            self._index += 1
        if self._index == start:
            self._reject_token(start - 1, "must be followed by a name")

    def _parse_postmodifier(self) -> None:
        start = self._index
        is_negated = bool(self._accept(lexicon.NEGATED_COPULAS))
        has_copula = is_negated or bool(self._accept(lexicon.COPULAS))
        if has_copula and self._parse_colors(is_premodifier=False, is_negated=is_negated):
            return
        has_ordinal = not is_negated and self._parse_ordinal()
        if is_negated or not (self._parse_position(has_ordinal) or self._parse_constraints()):
            word_class = self._classify_token(start, follows_noun=True)
            label = f"({word_class}) " if word_class else ""
            self._reject_token(start, f"{label}is not supported after the name")

    def _parse_position(self, follows_ordinal: bool) -> bool:
        """Consume a position among the instances. Returns False, consuming nothing, otherwise."""
        start = self._index
        if self._ordering in _DEPTH_ORDERINGS and self._accept(lexicon.VIEWPOINTS):
            return True  # "the nearest cup to me"
        is_counting = self._ordinal is not None and self._accept_word({"from"})
        has_preposition = is_counting or bool(self._accept(lexicon.LOCATIVES))
        if has_preposition:
            self._accept_word({"the", "my", "your"})
        ordering, last_word = self._accept(lexicon.ORDERINGS), self._words[self._index - 1]
        is_superlative = has_suffix(last_word, "est", "most")
        if has_preposition:
            self._accept_word({"side", *lexicon.PORTIONS})
            is_valid = ordering in ((*_SIDES, *_DEPTH_ORDERINGS) if is_counting else SIDES_XY)
        else:  # a bare "top" or "back" after a noun may name a part of it
            is_valid = last_word in ("left", "right") or is_superlative
            if ordering in _DEPTH_ORDERINGS:
                self._accept(lexicon.VIEWPOINTS)
            self._accept_word({"one"})
        # Any other word makes this a relation: "on the left shelf", "right behind the box".
        is_complete = (
            self._is_reference_end()
            or self._match(lexicon.COPULAS | lexicon.NEGATED_COPULAS)
            or (has_preposition and self._measure_relation(self._index))
        )
        if not (ordering and is_valid and is_complete):
            self._index = start
            return False
        self._set_ordering(ordering, self._words.index(last_word, start))
        self._is_ordinal_bound |= is_counting or (follows_ordinal and is_superlative)
        return True

    def _parse_constraints(self) -> bool:
        if not self._parse_constraint():
            return False
        while self._accept_word({"and"}):
            if not self._parse_constraint():
                self._index -= 1
                break
        return True

    def _parse_constraint(self) -> bool:
        """Consume one relation with its anchors. Returns False, consuming nothing, otherwise."""
        start = self._index
        while not self._match(lexicon.RELATIONS) and self._accept(lexicon.RELATION_PREFIXES):
            pass
        side, index = self._parse_side(), 0
        relation = Relation.ON if side else self._accept(lexicon.RELATIONS)
        if relation in _DISTANCE_RELATIONS.values() and start == self._ordinal_token_index + 1:
            index, self._ordinal = self._ordinal or 0, None  # "the cup second nearest to"
        if not relation and self._ordering and start < len(self._words):
            relation = _DISTANCE_RELATIONS.get((self._ordering, self._words[start]))
            if relation and (self._ordinal is None or self._is_ordinal_bound):
                index, self._ordinal, self._ordering = self._ordinal or 0, None, None
                self._index += 1  # "the second nearest cup to"
            else:
                relation = None
        if not relation:
            self._index = start
            return False
        if self._depth == MAX_RELATION_DEPTH:
            self._reject_token(start, f"nests relations beyond the limit of {MAX_RELATION_DEPTH}")
        anchors = self._parse_pair() if relation is Relation.BETWEEN else (self._parse_anchor(),)
        self._constraints.append(SpatialConstraint(relation, anchors, index, side))
        return True

    def _parse_side(self) -> Ordering | None:
        """Consume a part of the anchor, as in "on the left half of" or "in the middle of"."""
        start = self._index
        if self._accept_word({"on", "at", "in"}) and self._accept_word({"the"}):
            ordering = self._accept(lexicon.ORDERINGS)
            is_part = self._accept_word(lexicon.PORTIONS) or ordering is Ordering.MIDDLE
            self._accept_word({"side"})
            if ordering in SIDES_XY and self._accept_word({"of"}):
                # "On the left of the mug" is beside it, but nothing is placed beside the table.
                name_words = self._words[self._index : self._index + 2]
                is_on_surface = not lexicon.SURFACE_NAMES.isdisjoint(name_words)
                if is_part or (is_on_surface and ordering is not Ordering.TOP):
                    return ordering
        self._index = start
        return None

    def _parse_anchor(self) -> ObjectReference:
        return self.parse_reference(self._taught_anchor_names, self._depth + 1)

    def _parse_pair(self) -> tuple[ObjectReference, ...]:
        start = self._index
        self._accept_word({"the"})
        has_count = self._accept_word(lexicon.PAIR_COUNTS)
        if not (has_count := has_count and not self._tokens[self._index - 1].has_hyphen_after):
            self._index = start
        first = self._parse_anchor()
        if not has_count and self._accept_word({"and"}):
            return first, self._parse_anchor()
        if not is_plural(first.name) or first.selector:
            self._reject_token(start - 1, "needs two objects")
        name = make_singular(first.name)
        name = ANY_OBJECT if name in lexicon.GENERIC_NAMES else name
        return (dataclasses.replace(first, name=name),)

    def _set_ordering(self, ordering: Ordering, token_index: int) -> None:
        if self._ordering not in (None, ordering):
            assert self._ordering
            reason = f"is a second selector, after the {self._ordering.value}; give only one"
            self._reject_token(token_index, reason)
        self._ordering = ordering

    def _classify_token(self, index: int, follows_noun: bool) -> str | None:
        end = next(filter(self._is_name_end, range(index + 1, len(self._words) + 1)))
        # An -ing word without a complement is a noun: "wall hanging", but not "mug facing left".
        has_complement = end > index + 1 or (
            self._text.startswith((" left", " right"), self._tokens[index].end)
            and not self._measure_relation(end)
        )
        is_gerund = self._words[index].endswith("ing") and not has_complement
        following_words = self._words[index + 1 : end]
        return classify_word(self._tokens[index], follows_noun and not is_gerund, following_words)

    def _is_after_nominal_modifier(self, index: int) -> bool:
        return index > 0 and self._words[index - 1] in lexicon.NOMINAL_MODIFIERS

    def _get_lexical_names(self) -> Mapping[Words, bool]:
        if self._taught_name:
            return {tuple(token.word for token in tokenize_phrase(self._taught_name)): True}
        return lexicon.COMPOUNDS

    def _is_at_lexical_name(self) -> bool:
        is_match = self._match(lexicon.COMPOUNDS) or self._match(self._get_lexical_names())
        return self._index == len(self._words) or bool(is_match)

    def _is_name_end(self, index: int) -> bool:
        """Return whether the phrase ends at token `index`, or a postmodifier or "of" starts."""
        if index == len(self._words):
            return True
        if self._match(self._get_lexical_names(), index):
            return False
        word = self._words[index]
        if word in lexicon.HYPHENATED_PREFIXES and self._tokens[index].has_hyphen_after:
            return False
        if word == "and":  # "orange and the apple", but not "orange and white box"
            return not self._match(lexicon.COLORS | lexicon.SHADES, index + 1)
        if self._measure_relation(index) > 1:
            return True
        if (word,) in lexicon.ORDINAL_INDICES:
            return self._words[index + 1 : index + 2] == ("from",)
        if (word,) in lexicon.ORDERINGS:  # "glass left", but not "glass left cup"
            return self._is_name_end(index + 1) or bool(self._match(lexicon.VIEWPOINTS, index + 1))
        return (
            word in _PREPOSITIONS or word in lexicon.CLOSED_CLASSES["pronoun"] or word == "that's"
        )

    def _measure_relation(self, index: int) -> int:
        """Return the word count of the relation at token `index`, with its prefixes, or 0."""
        if matches := self._match(lexicon.RELATIONS, index):
            return len(matches[0])
        if self._match(lexicon.RELATION_PREFIXES, index):
            return (word_count := self._measure_relation(index + 1)) and word_count + 1
        return 0

    def _match(self, table: Mapping[Words, object], index: int | None = None) -> list[Words]:
        """Return the keys of `table` that start at token `index`, the longest first."""
        remaining = self._words[self._index if index is None else index :]
        prefixes = (remaining[:length] for length in range(len(remaining), 0, -1))
        return [prefix for prefix in prefixes if prefix in table]

    def _accept(
        self, table: Mapping[Words, _Value], *, must_precede_name: bool = False
    ) -> _Value | None:
        """Consume the longest key of `table` at the current token, and return its value."""
        for key in self._match(table):
            end = self._index + len(key)
            # "Left hand" must leave "hand" to the name in both "left hand" and "left hand drill".
            consumes_name = must_precede_name and (
                self._is_name_end(end) or self._match(self._get_lexical_names(), end - 1)
            )
            if not consumes_name:
                self._index = end
                return table[key]
        return None

    def _accept_word(self, words: Collection[str]) -> bool:
        is_match = self._index < len(self._words) and self._words[self._index] in words
        self._index += is_match
        return is_match

    def _reject_token(self, index: int, reason: str) -> NoReturn:
        word = self._words[min(index, len(self._words) - 1)]
        subject, advice = f"{self._field_name} {self._text!r}", _SYNTAX_HELP[self._field_name]
        raise InvalidRequest(f"Cannot parse {subject}: {word!r} {reason}. {advice}")
