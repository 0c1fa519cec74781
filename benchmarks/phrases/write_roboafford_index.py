"""Write `tokag eval` indexes of RoboAfford-Eval's referring and free-space questions.

    python benchmarks/phrases/write_roboafford_index.py DATA_DIRECTORY OUTPUT_DIRECTORY

DATA_DIRECTORY has questions.csv with the columns image, mask, category and question. Each question
is reduced to its phrase. The images whose number is 4 modulo 6 are held out.
"""

import argparse
import csv
import re
from collections import defaultdict
from pathlib import Path

# The instruction that precedes a phrase, in each category.
INSTRUCTION_PATTERNS = {
    "object reference": r".*?\bthe +(the )?",
    "spatial affordance": r".*?\b(space|area|region|spots(?= to))( that is| that's| that lies)?"
    r"( located| situated| found| positioned)? ",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    args = parser.parse_args()
    directory, rows_by_name = args.data_directory.resolve(), defaultdict(list)
    for row in csv.DictReader((directory / "questions.csv").read_text().splitlines()):
        if not (pattern := INSTRUCTION_PATTERNS.get(row["category"])):
            continue
        phrase = re.sub(pattern, "", row["question"], count=1).strip(". ")
        split = "held_out" if int(Path(row["image"]).stem) % 6 == 4 else "tuning"
        files = {"image": directory / row["image"], "mask": directory / row["mask"]}
        if row["category"] == "object reference":
            query = {"action": "pick up", "object": phrase.removesuffix(" in the image")}
            rows_by_name[f"referring_{split}"].append(files | query)
        else:
            rows_by_name[f"placement_{split}"].append(files | {"location": phrase})
    args.output_directory.mkdir(parents=True, exist_ok=True)
    for name, rows in rows_by_name.items():
        with (args.output_directory / f"{name}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows)


if __name__ == "__main__":
    main()
