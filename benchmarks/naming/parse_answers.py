"""Score the part names that are parsed from real Qwen3-VL answers.

    python benchmarks/naming/parse_answers.py qwen_answers.csv qwen_32b_answers.csv

Each file has the columns action, object and answer. They hold Table S6 of the paper, and the first
author's log (github.com/DrFirstLee/qwen3_AG, 38e20f9). `reference_names.csv` is model-labelled. A
parse is correct if its first name ends in a reference name, or if both name no part.
"""

import argparse
import csv
from collections import defaultdict
from pathlib import Path

from tokag_ros.core.request import Query
from tokag_ros.pipeline.answer_parsing import parse_part_names


def read_rows(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text().splitlines()))


def is_parse_correct(names: list[str], reference_names: str) -> bool:
    if not names or not reference_names:
        return not names and not reference_names
    return f" {names[0]}".endswith(tuple(f" {name}" for name in reference_names.split("|")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("answers", type=Path, nargs="+")
    references = {
        (row["file"], row["action"], row["object"]): row
        for row in read_rows(Path(__file__).with_name("reference_names.csv"))
    }
    outcomes_by_split = defaultdict(list)
    for path in parser.parse_args().answers:
        for row in read_rows(path):
            reference = references[path.name, row["action"], row["object"]]
            names = parse_part_names(row["answer"], Query.parse(row["action"], row["object"]))
            is_correct = is_parse_correct(names, reference["names"])
            outcomes_by_split[reference["split"]].append(is_correct)
            if not is_correct:
                print(f"{reference['split']}: parsed {names} from: {row['answer']}")
    for split, outcomes in outcomes_by_split.items():
        print(f"{split}: {sum(outcomes)} of {len(outcomes)}, {sum(outcomes) / len(outcomes):.3f}")


if __name__ == "__main__":
    main()
