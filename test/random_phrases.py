"""Seeded object phrases with their expected references, and corruptions of them.

The word lists are independent of the product's lexicon, so that an omission there fails a test.
"""

import random
from dataclasses import dataclass, replace

from tokag_ros.geometry.relations import Relation
from tokag_ros.grounding import InvalidRequest
from tokag_ros.pipeline.object_reference import (
    ColorAttribute,
    ObjectReference,
    Ordering,
    Selector,
    SpatialConstraint,
)
from tokag_ros.pipeline.phrase_grammar import parse_object_phrase, strip_determiners


def split_entries(text):
    return [entry.strip() for entry in text.split(",")]


NAMES = split_entries(
    """bowl, mug, can, glass, orange, drawer, scissors, lighter, chest, key ring, coffee mug,
    cracker box, light switch, frying pan, metal watering can, vanilla pudding box, slotted spoon,
    test tube, can opener, can of spam, bottle of red wine, t-shirt, pop-up toaster, 3d printer,
    wd-40, rubik's cube, back pack, center punch, red wine bottle, black pepper grinder, top hat,
    orange juice carton, first aid kit, non-stick pan, salt and pepper shaker, bottle top,
    hand drill, side table, cordless drill, stainless steel pot, flower bed, bird seed bag,
    10 mm wrench, 6 inch pliers, size 10 shoe, 96 well plate, iphone 12, cheez-it box,
    two-hole punch, over-ear headphones, no-spill cup, electrical wiring"""
)
TAUGHT_NAMES = split_entries("fixture 12, part no. 7, jig for left door, blue thing #3, other one")
COLORS = split_entries("red, orange, yellow, green, blue, purple, pink, brown, white, grey, black")
SELECTOR_TEMPLATES = {
    Ordering.LEFT: "left {}, leftmost {}, left-hand {}, far left {}, {} on the left, {} (left)",
    Ordering.RIGHT: "right {}, right-most {}, right-side {}, {} to my right, {} on the right side",
    Ordering.MIDDLE: "middle {}, central {}, {} in the centre",
    Ordering.TOP: "top {}, upper {}, above {}, {} at the top",
    Ordering.BOTTOM: "bottom {}, lowest {}, {} that is at the bottom",
    Ordering.TOP_LEFT: "top-left {}, upper left {}, {} in the top-left corner",
    Ordering.BOTTOM_RIGHT: "bottom right {}, {} at the lower right",
    Ordering.NEAREST: "nearest {}, front {}, {} closest to me, {} in front",
    Ordering.FARTHEST: "farthest {}, rear {}, behind {}, most distant {}, "
    "{} furthest away, {} at the back",
    Ordering.LARGEST: "largest {}, big {}, extra large {}",
    Ordering.SMALLEST: "smallest {}, little {}",
    Ordering.TALLEST: "tallest {}, tall {}",
    Ordering.SHORTEST: "shortest {}, shorter {}",
}
ORDINAL_TEMPLATES = {
    "second {} from the left": Selector(Ordering.LEFT, 1),
    "3rd {} from right": Selector(Ordering.RIGHT, 2),
    "first {} from the top": Selector(Ordering.TOP, 0),
    "{} second from the right": Selector(Ordering.RIGHT, 1),
    "second largest {}": Selector(Ordering.LARGEST, 1),
    "third-nearest {}": Selector(Ordering.NEAREST, 2),
}
RELATION_TEXTS = {
    Relation.LEFT_OF: "left of, to the left of, on the left side of, left to, just left of",
    Relation.RIGHT_OF: "right of, on the right of, right to, to the right-hand side of",
    Relation.IN_FRONT_OF: "in front of, directly in front of, standing in front of",
    Relation.BEHIND: "behind, right behind, to the rear of, which is behind",
    Relation.ABOVE: "above, located above",
    Relation.BELOW: "below, under, beneath",
    Relation.NEXT_TO: "next to, beside, near, close to, adjacent to, right next to",
    Relation.NEAREST_TO: "nearest to, closest to, that is closest to",
    Relation.FARTHEST_FROM: "farthest from, furthest away from",
    Relation.BETWEEN: "between, in between",
    Relation.ON: "on, on top of, atop, sitting on",
    Relation.IN: "in, inside, inside of",
}
# Each changes which instance is meant in a way that ObjectReference cannot represent.
FOREIGN_WORDS = split_entries(
    """other, another, remaining, last, next, wrong, no, never, every, both, two, #2, 7th, 21st,
    sixth, adjacent, nearby, opposite, against, outermost, innermost, leftward, rightwards,
    northern, darkest, emptiest, cheapest, heaviest, widest, best, darker, dirtier, thinner, wider,
    redder, more, less, slightly, almost, non-metal, nonwhite, unopened, unpainted, handleless,
    sugar-free, black-handled, left-facing, off-center, mid-left, or, isn't, without, /"""
)
FOREIGN_CLAUSES = split_entries(
    """next to, left of, beside it, behind me, between the box, between three mugs, not on the box,
    around the box, across from the box, with black handle, without a lid,
    w/o lid, touching the box, touching box, holding pens, containing water, facing left,
    filled with water, painted green, labeled a, that i used, that isn't empty,
    that is not on the left, which has a lid, other than the red one, but not the white one,
    and the plate, or cup, except the left one, like the other, number 2, opposite the drill,
    over there, north of box, second to last, bigger than the mug, you moved"""
)


@dataclass(frozen=True)
class PhraseCase:
    text: str
    expected: ObjectReference


def generate_phrase(rng: random.Random, depth: int = 2) -> PhraseCase:
    """Return a phrase that the grammar must accept, with up to `depth` levels of relations."""
    target = generate_simple_phrase(rng)
    relation = rng.choice(list(Relation))
    relation_text = rng.choice(split_entries(RELATION_TEXTS[relation]))
    # Two positions in a row read as one: "cup (right) behind", "cup at the top left of".
    is_ambiguous = target.text.endswith((")", "away", "to me")) or (
        target.text.endswith(("top", "bottom", "front", "back"))
        and relation_text.startswith(("left", "right"))
    )
    if not depth or is_ambiguous or rng.random() < 0.5:
        return target
    anchors = [generate_phrase(rng, depth - 1)]
    if relation is Relation.BETWEEN:
        anchors = [generate_simple_phrase(rng), generate_simple_phrase(rng)]
    anchor_text = " and ".join(f"the {strip_determiners(anchor.text)}" for anchor in anchors)
    constraint = SpatialConstraint(relation, tuple(anchor.expected for anchor in anchors))
    return PhraseCase(
        f"{target.text} {relation_text} {anchor_text}",
        replace(target.expected, constraints=(constraint,)),
    )


def generate_simple_phrase(rng: random.Random) -> PhraseCase:
    name = rng.choice(NAMES + TAUGHT_NAMES)
    first, second = rng.sample(COLORS, 2)
    has_first, lacks_first = ColorAttribute(first), ColorAttribute(first, is_negated=True)
    text, attributes = rng.choice(
        [
            (name, ()),
            (name, ()),
            (f"{first} {name}", (has_first,)),
            (f"{first}-colored {name}", (has_first,)),
            (f"dark {first} {name}", (ColorAttribute(first, shade="dark"),)),
            (f"{first} and {second} {name}", (has_first, ColorAttribute(second))),
            (f"non-{first} {name}", (lacks_first,)),
            (f"{name} that is {first}", (has_first,)),
            (f"{name} that isn't {first}", (lacks_first,)),
        ]
    )
    ordering = rng.choice(list(SELECTOR_TEMPLATES))
    template, selector = rng.choice(
        [
            ("{}", None),
            (rng.choice(split_entries(SELECTOR_TEMPLATES[ordering])), Selector(ordering)),
            (rng.choice(split_entries(SELECTOR_TEMPLATES[ordering])), Selector(ordering)),
            rng.choice(list(ORDINAL_TEMPLATES.items())),
        ]
    )
    determiner = rng.choice(["", "the ", "a ", "my ", "that "])
    return PhraseCase(
        determiner + template.format(text), ObjectReference(name, attributes, selector)
    )


def insert_foreign_text(rng: random.Random, text: str) -> str:
    """Return `text` with a foreign word at any word boundary, or a clause at its end."""
    if rng.random() < 0.5:
        return f"{text} {rng.choice(FOREIGN_CLAUSES)}"
    words = text.split()
    words.insert(rng.randint(0, len(words)), rng.choice(FOREIGN_WORDS))
    return " ".join(words)


def parse_or_get_error(text):
    try:
        return parse_object_phrase(text, TAUGHT_NAMES, TAUGHT_NAMES)
    except InvalidRequest as error:
        return error


def find_violations(seed: int, phrase_count: int) -> list[str]:
    """Describe each valid phrase that is misparsed, and each corrupted one that is accepted."""
    rng, violations = random.Random(seed), []
    for _ in range(phrase_count):
        case = generate_phrase(rng)
        if (actual := parse_or_get_error(case.text)) != case.expected:
            violations.append(f"{case.text!r}: expected {case.expected}, got {actual}")
        corrupted = insert_foreign_text(rng, case.text)
        if not isinstance(actual := parse_or_get_error(corrupted), InvalidRequest):
            violations.append(f"{corrupted!r}: expected InvalidRequest, got {actual}")
    return violations
