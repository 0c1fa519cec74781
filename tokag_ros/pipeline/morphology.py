"""Tokenization, and the classification of single words by the lexicon and by their inflection."""

from __future__ import annotations

import re
from dataclasses import dataclass

from tokag_ros.pipeline import lexicon
from tokag_ros.pipeline.lexicon import Words
from tokag_ros.pipeline.object_reference import ObjectReference

# A word with inner apostrophes, ampersands or decimal points, or any other single character.
_TOKEN_PATTERN = re.compile(r"\w+(?:['&]\w+|(?<=\d)[./]\d\w*)*['.]?|[^\s,()-]")
_TYPOGRAPHIC_TO_ASCII = str.maketrans("\u2018\u2019\u2010\u2011\u2013", "''---")
_GRADABLE_WORDS = lexicon.ADJECTIVES | set(lexicon.COLORS.values())


@dataclass(frozen=True)
class Token:
    word: str
    start: int  # character offsets in the phrase
    end: int
    has_hyphen_before: bool
    has_hyphen_after: bool


def is_plural(name: str) -> bool:
    return bool(re.search("[^su]s$", ObjectReference(name).head_noun))


def tokenize_phrase(text: str) -> list[Token]:
    text = text.translate(_TYPOGRAPHIC_TO_ASCII).rstrip(".!")
    return [
        Token(
            "and" if match[0] == "&" else match[0].removesuffix(".") or ".",
            *match.span(),
            has_hyphen_before=text[: match.start()].endswith("-"),
            has_hyphen_after=text[match.end() :].startswith("-"),
        )
        for match in _TOKEN_PATTERN.finditer(text)
    ]


def has_suffix(word: str, *suffixes: str) -> bool:
    """Return whether `word` is a stem with a vowel plus a suffix: "tallest", but not "chest"."""
    return word not in lexicon.NOUNS_WITH_SUFFIX and any(
        word.endswith(suffix) and set(word.removesuffix(suffix)) & set("aeiouy")
        for suffix in suffixes
    )


def is_past_participle(word: str) -> bool:
    return has_suffix(word, "ed") and not word.endswith(("eed", "bed"))


def _is_comparative(word: str) -> bool:
    """Most words in -er are nouns ("cracker"), so the stem must be a known adjective."""
    stem = word.removesuffix("er")
    # The spelling changes of "wider", "thinner" and "dirtier".
    stems = {stem, stem + "e", re.sub(r"(.)\1$", r"\1", stem), re.sub("i$", "y", stem)}
    return stem != word and not stems.isdisjoint(_GRADABLE_WORDS)


def _is_negative(word: str) -> bool:
    return (
        word.startswith("non")
        or word.endswith(("n't", "less"))
        or (word.startswith("un") and is_past_participle(word))
        or (word.startswith("un") and word[2:] in _GRADABLE_WORDS)
    )


def make_singular(name: str) -> str:
    noun = ObjectReference(name).head_noun
    singular = re.sub("(?<=ss)es$|(?<=[cs]h)es$|(?<=x)es$|(?<=to)es$|s$", "", noun)
    singular = re.sub("(?<=kni)ve$", "fe", re.sub("(?<=[rd])ie$", "y", singular))
    return name.replace(noun, singular, 1)


def _is_count_or_index(token: Token, following_words: Words) -> bool:
    """Return whether `token` is a numeral as in "2 cups" or "cup 2", rather than part of a name."""
    if token.word[0].isdigit() and token.word.endswith(("st", "nd", "rd", "th")):
        return True
    if token.has_hyphen_before or token.has_hyphen_after or any(map(str.isalpha, token.word)):
        return False  # "wd-40", "9v"
    if not following_words:
        return len(token.word) == 1  # a longer one is a model number: "iphone 12"
    # A count has a plural head, unlike "96 well plate".
    return is_plural(following_words[-1]) and following_words[0] not in lexicon.UNITS


def classify_word(token: Token, follows_noun: bool, following_words: Words) -> str | None:
    """Return the word class that excludes `token` from a name, or None if it is open-class.

    `following_words` are the words between `token` and the next postmodifier.
    """
    word, is_last = token.word, not following_words
    if token.has_hyphen_before:
        is_affix = word in lexicon.HYPHENATED_SUFFIXES and not token.has_hyphen_after
    else:
        is_postmodifier = follows_noun and len(following_words) < 2  # "mug on-shelf"
        is_affix = word in lexicon.HYPHENATED_PREFIXES and token.has_hyphen_after
        is_affix &= not is_postmodifier
    if is_affix or word in lexicon.ADJECTIVES:
        return None
    for word_class, members in lexicon.CLOSED_CLASSES.items():
        if word in members:
            return word_class
    is_participle = is_past_participle(word) or has_suffix(word, "ing")
    is_agent_noun = word in lexicon.AGENT_NOUNS and (follows_noun or is_last)
    tests = {
        "symbol": not word[0].isalnum(),
        "number": _is_count_or_index(token, following_words),
        "position": (word,) in lexicon.ORDERINGS or has_suffix(word, "ward", "wards", "most"),
        # "Orange" is the one colour term that is also an object.
        "colour": (word,) in lexicon.COLORS and not (is_last and word == "orange"),
        "negation": _is_negative(word) or (word == "free" and token.has_hyphen_before),
        "superlative": has_suffix(word, "est"),
        "comparative": _is_comparative(word) and not is_agent_noun,
        "participle": is_participle and follows_noun and not token.has_hyphen_before,
    }
    return next((word_class for word_class, is_member in tests.items() if is_member), None)
