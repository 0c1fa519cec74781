"""Run the phrase grammar's property test at scale, and parse object names that it did not generate.

    PYTHONPATH=test python benchmarks/phrases/grammar.py [--index CSV ...] [--wordnet DIRECTORY]

Debian's package wordnet-base installs WordNet 3.0 in /usr/share/wordnet.
"""

import argparse
import csv
from collections import defaultdict
from pathlib import Path

from random_phrases import find_violations

from tokag_ros.grounding import InvalidRequest
from tokag_ros.pipeline.phrase_grammar import parse_object_phrase

ARTIFACT_AND_FOOD_FILES = ("06", "13")  # WordNet's lexicographer file numbers


def read_wordnet_names(directory: Path) -> set[str]:
    names = set()
    for line in (directory / "data.noun").read_text().splitlines():
        fields = line.split()
        if not line.startswith(" ") and fields[1] in ARTIFACT_AND_FOOD_FILES:
            lemmas = fields[4 : 4 + 2 * int(fields[3], 16) : 2]
            names.update(lemma.replace("_", " ").lower() for lemma in lemmas)
    return names


def report_names(title: str, names: set[str], is_verbose: bool) -> None:
    names_by_outcome = defaultdict(list)
    for name in sorted(names):
        try:
            outcome = "unchanged" if parse_object_phrase(name).name == name else "qualified"
        except InvalidRequest:
            outcome = "refused"
        names_by_outcome[outcome].append(name)
    print(title, {outcome: len(members) for outcome, members in names_by_outcome.items()})
    if is_verbose:
        for outcome in ("qualified", "refused"):
            print(f"  {outcome}: {', '.join(names_by_outcome[outcome])}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1000)
    parser.add_argument("--count", type=int, default=200_000, help="the number of phrases")
    parser.add_argument("--index", type=Path, nargs="*", default=[], help="tokag eval indexes")
    parser.add_argument("--wordnet", type=Path)
    parser.add_argument("--verbose", action="store_true", help="list the names that change")
    args = parser.parse_args()
    violations = find_violations(args.seed, args.count)
    print(f"{args.count} phrases and their corruptions: {len(violations)} violations")
    for violation in violations:
        print(" ", violation)
    for path in args.index:
        rows = csv.DictReader(path.read_text().splitlines())
        report_names(str(path), {row["object"] for row in rows}, args.verbose)
    if args.wordnet:
        report_names("WordNet", read_wordnet_names(args.wordnet), args.verbose)


if __name__ == "__main__":
    main()
