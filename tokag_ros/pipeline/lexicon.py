"""The English word classes that the terminals of `phrase_grammar` refer to.

Nouns are an open class and are not listed. A multi-word entry is written with hyphens, and matches
with hyphens or spaces.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import TypeVar

from tokag_ros.geometry.relations import Relation
from tokag_ros.pipeline.object_reference import Ordering

Words = tuple[str, ...]
_Value = TypeVar("_Value")


def _build_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _build_table(entries_by_value: Mapping[_Value, str]) -> dict[Words, _Value]:
    return {
        tuple(entry.split("-")): value
        for value, entries in entries_by_value.items()
        for entry in entries.split()
    }


def _build_phrases(text: str) -> dict[Words, bool]:
    return _build_table({True: text})


def _combine_entries(*slots: str) -> str:
    """Return the entries that take one alternative from each slot. "_" is the empty alternative."""
    combinations = itertools.product(*(slot.split() for slot in slots))
    return "".join(f" {'-'.join(word for word in words if word != '_')}" for words in combinations)


# Words that the grammar interprets.

# Taught names are stored without these, so adding one would hide existing examples.
DETERMINERS = _build_set("the a an this that my your any some")
ORDERINGS = _build_table(
    {
        Ordering.LEFT: "left leftmost left-most far-left left-hand left-side left-hand-side",
        Ordering.RIGHT: "right rightmost right-most far-right right-hand right-side "
        "right-hand-side",
        Ordering.MIDDLE: "middle centre center central",
        Ordering.TOP: "top topmost top-most uppermost upper highest higher above",
        Ordering.BOTTOM: "bottom bottommost bottom-most lowermost lowest lower below",
        Ordering.TOP_LEFT: "top-left upper-left back-left",
        Ordering.TOP_RIGHT: "top-right upper-right back-right",
        Ordering.BOTTOM_LEFT: "bottom-left lower-left front-left",
        Ordering.BOTTOM_RIGHT: "bottom-right lower-right front-right",
        Ordering.NEAREST: "nearest closest nearer closer near front frontmost front-most",
        Ordering.FARTHEST: "farthest furthest farther further far back backmost rear rearmost "
        "most-distant behind",
        Ordering.LARGEST: "largest biggest larger bigger large big extra-large very-large very-big",
        Ordering.SMALLEST: "smallest smaller small tiniest tiny little extra-small very-small",
        Ordering.TALLEST: "tallest taller tall",
        Ordering.SHORTEST: "shortest shorter short",
    }
)
ORDINAL_INDICES = _build_table(
    dict(enumerate(["first 1st", "second 2nd", "third 3rd", "fourth 4th", "fifth 5th"]))
)
COLORS = _build_table(
    {
        "red": "red reddish crimson scarlet maroon burgundy",
        "orange": "orange orangish",
        "yellow": "yellow yellowish",
        "green": "green greenish",
        "turquoise": "turquoise teal cyan",
        "blue": "blue bluish navy navy-blue",
        "purple": "purple purplish violet",
        "pink": "pink pinkish magenta",
        "brown": "brown brownish",
        "white": "white whitish off-white",
        "grey": "grey gray greyish grayish",
        "black": "black blackish",
    }
)
SHADES = _build_table({"dark": "dark deep", "light": "light pale bright"})
COLOR_SUFFIXES = _build_phrases("colored coloured color colour")
NEGATIONS = _build_phrases("non not")
COPULAS = _build_phrases("that-is which-is that's")
NEGATED_COPULAS = _build_phrases("that-isn't which-isn't that-is-not which-is-not that's-not")
LOCATIVES = _build_phrases("on to at in")
VIEWPOINTS = _build_phrases(
    "away one to-the-camera from-the-camera to-me from-me to-you from-you to-us from-us"
)
IMAGE_PHRASES = _build_phrases(
    "in-the-image in-the-picture in-the-photo of-the-image of-the-picture of-the-photo"
)
_SIDE_PREFIXES = "_ to-the on-the at-the to on at"
RELATIONS = _build_table(
    {
        Relation.LEFT_OF: _combine_entries(_SIDE_PREFIXES, "left", "_ side hand-side", "of to"),
        Relation.RIGHT_OF: _combine_entries(_SIDE_PREFIXES, "right", "_ side hand-side", "of to"),
        Relation.IN_FRONT_OF: "before"
        + _combine_entries("in in-the to-the at-the on-the", "front", "_ side", "of"),
        Relation.BEHIND: "behind"
        + _combine_entries("in in-the to-the at-the on-the", "back rear", "_ side", "of"),
        Relation.ABOVE: "above over",
        Relation.BELOW: "below under beneath underneath",
        Relation.NEXT_TO: "next-to beside near near-to by close-to adjacent-to alongside",
        Relation.NEAREST_TO: _combine_entries("nearest closest nearer closer", "_ to"),
        Relation.FARTHEST_FROM: "most-distant-from"
        + _combine_entries("farthest furthest farther further", "_ away", "from"),
        Relation.BETWEEN: "between in-between",
        Relation.ON: "on onto upon atop on-top-of on-the-top-of ontop-of",
        Relation.IN: "in into inside inside-of within",
    }
)
# These precede a relation without changing it: "right behind", "standing on".
RELATION_PREFIXES = _build_phrases(
    """right just directly immediately located situated placed positioned sitting standing lying
    resting"""
)
PORTIONS = _build_set("part portion half end corner area section")
PAIR_COUNTS = _build_set("two 2 both")
GENERIC_NAMES = _build_set("object item thing")
# With depth, these name the supporting surface, which needs no detector.
SURFACE_NAMES = _build_set("table tabletop desk counter countertop worktop workbench surface")

# Closed classes. Their words relate, count or negate, and are never part of a name.

_PARTICLES = _build_set("up down in out on off over through")
_CARDINALS = _build_set(
    "zero one two three four five six seven eight nine ten eleven twelve twenty hundred"
)
# The exceptions are the ends of a hyphenated word: "over-ear headphones", "pop-up toaster".
HYPHENATED_PREFIXES = _PARTICLES | _CARDINALS | _build_set("after all high low no under")
HYPHENATED_SUFFIXES = _PARTICLES | _build_set("all it")
CLOSED_CLASSES = {
    "preposition": _PARTICLES
    | _build_set(
        """aboard about above across after against along alongside amid amidst among amongst
        around as astride at atop barring before behind below beneath beside besides
        between betwixt beyond by despite during except excluding for from inside into like minus
        near next of onto ontop opposite outside past per plus sans since than throughout till to
        toward towards under underneath unlike until unto upon versus via vs with within
        without"""
    ),
    "conjunction": _build_set("and or nor but either neither if unless whether because while so"),
    "negation": _build_set("no not non none never nothing instead rather"),
    "pronoun": DETERMINERS
    | _build_set(
        """me you he she it we they him her us them his its our their mine yours hers ours theirs
        these those which who whom whose what where when whichever whatever ones something
        anything everything"""
    ),
    "verb": _build_set(
        "is are was were be been being has have had having do does did cannot could should would"
    ),
    "quantifier": _build_set(
        """all both each every few fewer many much several more most less least enough only
        other others another same different else last final former latter previous prior
        following preceding remaining penultimate wrong correct best worst better worse"""
    ),
    "number": _CARDINALS
    | _build_set("first second third fourth fifth sixth seventh eighth ninth tenth"),
    "adverb": _build_set(
        """very too quite almost nearly slightly just also again now then here there yonder ahead
        apart aside away please directly immediately"""
    ),
    "position": _build_set(
        """adjacent nearby neighboring neighbouring close distant faraway inner outer mid high low
        foreground background north south east west northern southern eastern western starboard
        lefthand righthand leftside rightside"""
    ),
}

# Open classes. These lists only admit constructions that are rejected otherwise.

# Modifiers that can also be the whole name, so that a clause may follow: "glass touching box".
NOMINAL_MODIFIERS = _build_set("glass iron light orange paper stone toy")
# These distinguish instances of one kind, where other modifiers name the kind.
STATE_ADJECTIVES = _build_set(
    """bright broken clean closed cold dark deep dirty dry dull empty fresh full heavy hot long
    narrow new old open pale ripe shallow sharp shiny slim thick thin used wet wide"""
)
# A colour, a size or a participle may follow one of these, and no other word of a name.
ADJECTIVES = STATE_ADJECTIVES | _build_set(
    """aluminium aluminum bamboo brass cardboard ceramic chrome copper cotton enamel foam glass
    gold golden iron leather metal metallic nylon paper plastic porcelain rubber silicone silver
    stainless steel stone wicker wood wooden cordless wireless electric digital toy
    clear flat hard light plain round soft square transparent"""
)
# Nouns and gerunds whose endings look like a participle or a superlative.
NOUNS_WITH_SUFFIX = _build_set(
    """baking bearing bedding boxing building camping carving ceiling charging chopping cleaning
    clothing coloring colouring cooking crimping cutting dining dishwashing drawing dressing
    drinking dumpling earring fishing fitting folding frosting frying gaming grinding hiking housing
    icing ironing knitting lightning magnifying masking measuring mixing mounting packing
    painting paring pruning pudding reading rocking rolling running sanding seasoning serving
    sewing shaving shipping shopping sleeping sliding soldering steering stocking training
    tubing vending walking washing watering welding wrapping writing
    awning bushing casing coupling filling lining molding railing topping
    armrest backrest footrest forest guest harvest headrest"""
)
UNITS = _build_set("mm cm m inch ft foot ml cl l liter litre oz g kg lb v volt w watt amp")
# Nouns that are also the comparative of one of ADJECTIVES.
AGENT_NOUNS = _build_set("cleaner drier dryer lighter opener")
# Names that contain a word of another class. A colour or a position in one selects nothing.
COMPOUNDS = _build_phrases(
    """back-pack back-brush back-brace back-cushion back-massager back-rest back-saw
    back-scratcher back-button chair-back seat-back
    center-punch centre-punch center-drill centre-drill center-finder centre-finder center-piece
    centre-piece center-console centre-console
    top-hat top-coat spinning-top tank-top crop-top bottle-top table-top counter-top stove-top
    cook-top desk-top lap-top top-loader front-loader bottom-bracket rear-view-mirror right-angle
    left-handed right-handed high-chair high-heel high-heels tall-boy big-mac short-rib
    short-sleeve
    red-wine white-wine red-bull red-pepper red-onion red-cabbage red-bean red-beans
    orange-juice orange-soda orange-peel orange-peeler orange-squeezer orange-juicer
    orange-marmalade orange-slice yellow-pages yellow-mustard green-tea green-bean green-beans
    green-onion green-pea green-peas blue-cheese blue-berry blue-tooth blue-print brown-sugar
    brown-rice brown-bread brown-sauce white-board white-out white-bread white-chocolate
    white-pepper white-rice white-sugar white-vinegar white-glue white-spirit egg-white
    earl-grey black-board black-pepper black-tea black-bean black-beans black-berry
    hash-brown
    hand-drill hand-mixer hand-sanitizer hand-saw hand-soap hand-towel side-table side-cutters
    hot-dog hot-sauce hot-plate hot-glue hot-chocolate dark-chocolate dry-erase wet-wipes
    inner-tube round-bottom
    glass-cleaner lighter-fluid dryer-sheet dryer-sheets
    first-aid non-stick nonstick non-slip on-off on-button off-button on-switch
    off-switch up-button down-button down-jacket to-go all-in-one jack-in-the-box
    upside-down close-button
    salt-and-pepper mortar-and-pestle nut-and-bolt mac-and-cheese macaroni-and-cheese
    half-and-half head-and-shoulders black-and-decker usb-a type-a"""
)
