"""Extracts part names from a VLM's free-form answer with a shallow noun-phrase parser.

The parser knows English function words only, so any noun can be a part name.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from tokag_ros.core.request import Query
from tokag_ros.pipeline.types import BODY

_OBJECT = "<object>"  # the token that replaces each mention of the query's object
_ENDINGS = "ves|fe?|ies|y|es|e|(?<!s)s"  # the letters in which a plural and its singular differ
_MAX_NAME_LENGTH = 2  # words: the head noun and one modifier


def _build_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


_DETERMINERS = _build_set("the a an its 's")
_USER_DETERMINERS = _build_set("their your his her my our")  # "their hands" names no part
_COPULAS = _build_set("is are was were be")
_CONJUNCTIONS = _build_set("and or /")
_NEGATIONS = _build_set("no not none cannot n't without")
_REFINEMENTS = _build_set("specifically particularly especially namely")
_PREPOSITIONS = _build_set(
    """of for to with by in on at from into onto near around along under over through between
    during against across via"""
)
_FUNCTION_WORDS = (
    (_DETERMINERS | _USER_DETERMINERS | _COPULAS | _CONJUNCTIONS | _NEGATIONS | _PREPOSITIONS)
    | _REFINEMENTS
    | _build_set("it they them you we i he she one this that these those there both either itself")
    | _build_set("can could may might must should will would do does has have use uses used using")
    | _build_set("also often always sometimes most more when while if as like such yes")
)
# These refer to the conversation or to the user.
_META_NOUNS = _build_set("answer question term image picture photo action people person user hand")
# These name a part only with a modifier, as in "top part".
_GENERIC_NOUNS = _build_set("part portion section area region component object item")
_EMPTY_MODIFIERS = _build_set("main primary specific key relevant correct")

_CLAUSE_BOUNDARY = re.compile(r"[.;!?\n]|\b(?:but|so|however|instead)\b")
_EXPLANATION = re.compile(
    r"(?<=.)(?:,\s*as\b|\bas (?:it|they|this)\b|\b(?:because|since|where)\b).*"
)
_RELATIVE_CLAUSE = re.compile(r",\s*which\b.*?(?:,(?=\s*(?:is|are)\b)|$)")
_FRONTED_CLAUSE = re.compile(r"^\s*(?:when|while|if|in|to|for|during|based)\b[^,]*,")
_TOKEN = re.compile(rf"{_OBJECT}|n't|'s\b|[^\W_]+?(?=n't)|[^\W_]+(?:-[^\W_]+)*|[,:/]")


def parse_part_names(answer: str, query: Query) -> list[str]:
    """Return the parts that `answer` names, the main one first, or [] if it names none.

    The whole object is `BODY`. Negated clauses and explanations contribute no name.
    """
    for clause in _CLAUSE_BOUNDARY.split(_normalize_answer(answer, query)):
        clause = _RELATIVE_CLAUSE.sub("", _EXPLANATION.sub("", clause))
        tokens = _TOKEN.findall(_FRONTED_CLAUSE.sub("", clause))
        if names := _parse_clause(tokens):
            return names
    return []


def get_noun_stem(noun: str) -> str:
    """Return a stem that a regular plural shares with its singular, for comparisons only."""
    return re.sub(rf"(?<=..)(?:{_ENDINGS})$", "", noun)


def _normalize_answer(answer: str, query: Query) -> str:
    """Remove Markdown, glosses and the quoted action, and replace the object by `_OBJECT`."""
    text = answer.lower().replace("_", " ").replace("\u2019", "'")
    text = re.sub(r"[*`#]|^\s*(?:-|\d+\.)\s", "", text, flags=re.MULTILINE)
    text = re.sub(rf"[\"'\u201c\u2018]{re.escape(query.action)}[,.]?[\"'\u201d]", " it ", text)
    text = re.sub(r",\s*(?:also )?(?:known as|called)\b", ", namely", text)
    text = re.sub(r"\((or [^)]*)\)", r"\1", text)
    text = re.sub(r"\([^)]*\)?", " ", text)
    text = re.sub(r"[\u2013\u2014]|\s-\s", ", ", text)
    *modifiers, noun = query.object.split()
    prefix = "".join(rf"(?:{re.escape(word)}\s+)?" for word in modifiers)
    # A compound's last element also refers to the object: "ball" to "basketball".
    suffixes = [noun[index:] for index in range(3, len(noun) - 3)]
    nouns = "|".join(re.escape(get_noun_stem(word)) for word in (noun, *suffixes))
    return re.sub(rf"\b{prefix}(?:{nouns})(?:{_ENDINGS})?\b", _OBJECT, text)


def _parse_clause(tokens: Sequence[str]) -> list[str]:
    """Return the clause's first part name, with those that are coordinated with it or refine it."""
    names: list[str] = []
    is_about_user, previous_end = False, 0
    for start, end in _find_noun_phrases(tokens):
        if _NEGATIONS.intersection([*tokens[:start], *tokens[end : end + 2]]):
            break
        link, previous_end = set(tokens[previous_end:start]) - _DETERMINERS, end
        if names and link == {"of"}:
            continue
        is_coordinated = link <= {",", *_CONJUNCTIONS, *_REFINEMENTS}
        is_complement = bool(link & _COPULAS) and tokens[start - 2] in _COPULAS
        if names and not (is_coordinated or (is_complement and _is_generic(names[0]))):
            break
        is_about_user = bool(link & _USER_DETERMINERS) or (is_about_user and is_coordinated)
        if not is_about_user and (name := _format_name(tokens[start:end], tokens[end : end + 1])):
            names.append(name)
    unique_names = {get_noun_stem(name): name for name in reversed(names)}.values()
    return sorted(unique_names, key=lambda name: (_is_generic(name), names.index(name)))


def _find_noun_phrases(tokens: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Yield the start and end index of each noun phrase, without its determiner."""
    openers = _DETERMINERS | _USER_DETERMINERS | {"", ",", ":", "use", "using"}
    end = 0
    for start, previous in enumerate(["", *tokens[:-1]]):
        is_conjunct = previous in _CONJUNCTIONS and set(tokens[end : start - 1]) <= {","}
        is_predicate = previous in _COPULAS and end > 0 and start == len(tokens) - 1
        if start < end or not (previous in openers or is_conjunct or is_predicate):
            continue
        index = start
        while index < len(tokens) and (
            _is_nominal(tokens, index) or (index > start and _is_modifier_comma(tokens, index))
        ):
            index += 1
        if index > start:
            end = index
            yield start, end


def _is_nominal(tokens: Sequence[str], index: int) -> bool:
    """Whether the token at `index` can be a noun or its modifier."""
    token, following = tokens[index], tokens[index + 1] if index + 1 < len(tokens) else ""
    if token in _FUNCTION_WORDS or token in ",:" or token.endswith(("ally", "rily", "ntly", "nly")):
        return False
    if token == _OBJECT or (index > 0 and tokens[index - 1] in _DETERMINERS):
        return True
    is_participle = token.endswith("ed") and (not following or following in _PREPOSITIONS)
    has_direct_object = following in {"the", "a", "an", "its", "it", "you", *_USER_DETERMINERS}
    return not (is_participle or has_direct_object)


def _is_modifier_comma(tokens: Sequence[str], index: int) -> bool:
    """Whether `index` holds the comma of "flat, wide slats", and not of "lid, cap, or cork"."""
    end = index + 1
    while end < len(tokens) and (tokens[end] == "," or _is_nominal(tokens, end)):
        end += 1
    is_list = end < len(tokens) and tokens[end] in _CONJUNCTIONS
    has_noun = end - index > _MAX_NAME_LENGTH and tokens[index + 1] != ","
    return tokens[index] == "," and has_noun and not is_list


def _format_name(phrase: Sequence[str], following: Sequence[str]) -> str:
    """Return the part that `phrase` names, or "" if it names none."""
    if phrase[0] in ("entire", "whole") or ("itself" in following and phrase[-1] == _OBJECT):
        return BODY
    if phrase[-1] == _OBJECT or {phrase[-1], phrase[-1].removesuffix("s")} & _META_NOUNS:
        return ""
    words = [word for word in phrase if word not in {_OBJECT, ",", *_EMPTY_MODIFIERS}]
    if words[-1:] == [BODY] or words == ["surface"]:
        return BODY
    name = " ".join(words[-_MAX_NAME_LENGTH:])
    return "" if len(words) == 1 and _is_generic(name) else name


def _is_generic(name: str) -> bool:
    return name.rpartition(" ")[2].removesuffix("s") in _GENERIC_NOUNS
