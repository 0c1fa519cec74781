"""Score `default` on SmolVLM, with real answers of Qwen3-VL forced in place of its own.

    python benchmarks/naming/force_answers.py ip/held_out.csv qwen_32b_answers.csv

Only cases whose action and object have an answer are scored. The attention is SmolVLM's, and the
detector is that of `cpu`. The answers were given for other images of the same kinds of object.
"""

import argparse
import csv
import re
from pathlib import Path

import numpy as np

from tokag_ros.core.request import Query
from tokag_ros.evaluation.datasets import load_cases
from tokag_ros.evaluation.metrics import score_result
from tokag_ros.grounding import Grounder, Settings, Status
from tokag_ros.grounding.pictures import read_mask, read_rgb
from tokag_ros.models.vlm.decoding import Prompt

CPU_SETTINGS = (
    *("vlm", "segmenter", "open_segmenter", "object_threshold"),
    *("min_image_size", "max_image_size", "cpu_int8"),
)


class ForcedAnswerEngine:
    """Wraps `engine`, and teacher-forces `answer`, if it is set, for every free-form prompt."""

    def __init__(self, engine):
        self.engine, self.answer = engine, ""

    def __getattr__(self, name):
        return getattr(self.engine, name)

    def generate_answers(self, prompts, *arguments, **options):
        forced_prompts = [
            Prompt(prompt.question, 0, self.answer)
            if self.answer and not prompt.forced_prefix
            else prompt
            for prompt in prompts
        ]
        return self.engine.generate_answers(forced_prompts, *arguments, **options)


def make_key(action: str, object_name: str) -> tuple[str, str]:
    """Return a key that "sit" and "sit_on" share."""
    query = Query.parse(action, object_name)
    return re.sub(r" (on|with)$", "", query.action), query.object


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("index", type=Path)
    parser.add_argument("answers", type=Path, help="a CSV with the columns action, object, answer")
    parser.add_argument("--own", action="store_true", help="keep SmolVLM's own answers")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="score every Nth case")
    parser.add_argument("--part-head", default="builtin", help="one that never saw the index")
    args = parser.parse_args()
    answers = {
        make_key(row["action"], row["object"]): row["answer"]
        for row in csv.DictReader(args.answers.read_text().splitlines())
    }
    cases = [
        case for case in load_cases(args.index) if make_key(case.action, case.object) in answers
    ][:: args.every]
    cpu = Settings.from_preset("cpu")
    overrides = {name: getattr(cpu, name) for name in CPU_SETTINGS}
    overrides["part_head"] = args.part_head
    grounder = Grounder.from_preset("default", cuda_graphs=False, max_instances=1, **overrides)
    grounder.models.engine = engine = ForcedAnswerEngine(grounder.models.engine)
    outcomes = []
    for case in cases:
        engine.answer = "" if args.own else answers[make_key(case.action, case.object)]
        rgb = read_rgb(case.image_path)
        result = grounder.ground(rgb, case.action, case.object)
        record = score_result(result, read_mask(case.mask_path), None, rgb.shape[1::-1], 224, False)
        outcomes.append((record.peak_on_part, result.status is Status.OK))
        columns = case.action, case.object, record.status, record.peak_on_part, record.answer[:60]
        print(*columns, sep=" | ", flush=True)
    is_on_part, is_ok = np.array(outcomes).T
    print(
        f"{len(cases)} cases: peak on part {is_on_part.mean():.2f}, OK {is_ok.mean():.2f}, "
        f"precision {is_on_part[is_ok].mean():.2f}"
    )


if __name__ == "__main__":
    main()
