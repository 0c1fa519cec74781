"""Counts the forward passes that recorded answers of a VLM need with speculative decoding.

Usage: drafts.py ANSWERS.csv, with the columns action, object and answer. Each question is asked
once, in a random order, of an engine that has seen only the earlier ones. No model runs: the
recorded answer stands for its predictions, and each word or punctuation mark is one token.
"""

import csv
import functools
import random
import re
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from tokag_ros.core.request import Query
from tokag_ros.grounding import Settings
from tokag_ros.models.vlm.decoding import DecodeSequence, DraftModel
from tokag_ros.pipeline.prompting import make_open_ended_prompts

STOP_TOKEN, ORDER_COUNT = 0, 20
TOKEN_IDS = defaultdict(lambda: len(TOKEN_IDS) + 1)


def tokenize_text(text):
    return tuple(TOKEN_IDS[word] for word in re.findall(r" ?\w+| ?[^\w\s]+", text))


def count_passes(draft_model, query, answer_text):
    (prompt,) = make_open_ended_prompts(query, Settings(), Settings().max_new_tokens)
    query_values = [tokenize_text(term) for term in prompt.query_values]
    for template in prompt.templates:
        *pieces, last_piece = map(tokenize_text, template)
        draft_model.add_template([*pieces, (*last_piece, STOP_TOKEN)], query_values)
    answer = (*tokenize_text(answer_text), STOP_TOKEN)
    draft = functools.partial(draft_model.propose_tokens, query_values=query_values)
    sequence = DecodeSequence((STOP_TOKEN,), (), prompt.max_new_tokens, draft, [STOP_TOKEN])
    pass_count = 0
    while not sequence.has_all_outputs:
        tokens, _ = sequence.propose_tokens()
        positions = range(sequence.cached_count, sequence.cached_count + len(tokens))
        sequence.accept_tokens(
            tokens, [answer[min(x, len(answer) - 1)] for x in positions], positions
        )
        pass_count += 1
    draft_model.add_answer(sequence.answer, query_values)
    return pass_count


def main():
    with Path(sys.argv[1]).open(newline="", encoding="utf-8-sig") as file:
        rows = [{k: v.replace("_", " ") for k, v in row.items()} for row in csv.DictReader(file)]
    cases = list({Query(row["action"], row["object"]): row["answer"] for row in rows}.items())
    cold = [count_passes(DraftModel(), *case) for case in cases]
    in_sequence = []
    for seed in range(ORDER_COUNT):
        draft_model = DraftModel()
        order = random.Random(seed).sample(cases, len(cases))
        in_sequence += [count_passes(draft_model, *case) for case in order]
    token_count = statistics.mean(len(tokenize_text(text)) + 1 for _, text in cases)
    print(f"{len(cases)} answers of {token_count:.1f} tokens")
    print(f"{statistics.mean(cold):.1f} passes as an engine's first question")
    print(f"{statistics.mean(in_sequence):.1f} passes in sequence")


if __name__ == "__main__":
    main()
