"""Speculative decoding, caching and batching give the same answers as stock transformers."""

import functools

import checkpoints
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from recorded_graphs import RecordedGraph

from tokag_ros.evaluation.bench.stock_models import StockVlm
from tokag_ros.models.vlm.decoding import DecodeSequence, DraftModel
from tokag_ros.models.vlm.engine import Engine, Prompt
from tokag_ros.models.vlm.families import FAMILIES

CPU = torch.device("cpu")
RGB = np.random.default_rng(0).integers(256, size=(60, 80, 3), dtype=np.uint8)
SYSTEM_PROMPT = "You are a helpful assistant."
QUESTION = "which part of the cup is used?"


@pytest.fixture(scope="module")
def stock_vlm(tiny_models):
    return StockVlm(tiny_models["vlm"], CPU, torch.float32)


@pytest.fixture(params=[False, True], ids=["dynamic", "static"])
def engine(request, tiny_models):
    engine = Engine(tiny_models["vlm"], CPU, torch.float32)
    if request.param:
        engine.use_graphs(RecordedGraph)
    engine.prefill_image(RGB, 256, SYSTEM_PROMPT)
    return engine


def generate_answers(engine, *prompts, **options):
    return engine.generate_answers(
        prompts, np.ones((1, engine.layer_count, engine.head_count), np.float32), **options
    )


def assert_matches_stock(answer, stock_vlm, question, length):
    inputs = stock_vlm.make_inputs(RGB, 256, SYSTEM_PROMPT, question)
    ids = stock_vlm.generate(inputs, length)
    assert list(answer.ids) == ids
    np.testing.assert_allclose(
        answer.attention_maps[0], stock_vlm.compute_maps(inputs, ids), atol=1e-4
    )


@pytest.mark.parametrize("correct_count", [0, 3, 8])
def test_draft_of_any_quality_gives_stock_answer(engine, stock_vlm, correct_count):
    prompt = Prompt(QUESTION, 8)
    (expected,) = generate_answers(engine, prompt)
    unused_token = min(set(range(20)) - set(expected.ids))
    engine._history[prompt] = expected.ids[:correct_count] + (unused_token,) * (8 - correct_count)
    (answer,) = generate_answers(engine, prompt, use_history=True)
    assert answer.accepted_draft_count == correct_count
    assert_matches_stock(answer, stock_vlm, QUESTION, 8)
    np.testing.assert_allclose(answer.attention_maps, expected.attention_maps, atol=1e-5)


def test_batched_questions_do_not_attend_to_each_other(engine, stock_vlm):
    lengths = {QUESTION: 3, QUESTION + " Why?": 7, "which part of the knife?": 5}
    answers = generate_answers(engine, *(Prompt(*item) for item in lengths.items()))
    for answer, item in zip(answers, lengths.items(), strict=True):
        assert_matches_stock(answer, stock_vlm, *item)


def test_question_longer_than_kv_cache_gives_stock_answer(engine, stock_vlm):
    question = "z" * 700
    assert_matches_stock(*generate_answers(engine, Prompt(question, 2)), stock_vlm, question, 2)


def test_stop_token_ends_answer_and_has_attention_map(engine):
    (unstopped,) = generate_answers(engine, Prompt(QUESTION, 8))
    engine.model.generation_config.eos_token_id = [0, unstopped.ids[1]]
    (stopped,) = generate_answers(engine, Prompt(QUESTION, 8), use_history=True)
    assert stopped.ids == unstopped.ids[:2]
    np.testing.assert_allclose(stopped.attention_maps, unstopped.attention_maps[:, :2], atol=1e-5)


def test_forced_prefix_has_stock_attention_maps(engine, stock_vlm):
    (answer,) = generate_answers(engine, Prompt(QUESTION, 0, forced_prefix="The handle"))
    assert answer.tokens == ("The", " handle")
    expected = stock_vlm.compute_maps(
        stock_vlm.make_inputs(RGB, 256, SYSTEM_PROMPT, QUESTION), list(answer.ids)
    )
    np.testing.assert_allclose(answer.attention_maps[0], expected, atol=1e-4)


def test_each_selection_sums_only_its_weighted_heads(engine, stock_vlm):
    weights = np.zeros((2, engine.layer_count, engine.head_count), np.float32)
    weights[0, 2, 1] = weights[1, 0, 3] = 1
    (answer,) = engine.generate_answers([Prompt(QUESTION, 0, forced_prefix="The")], weights)
    inputs = stock_vlm.processor(
        text=[stock_vlm._family.render_chat(SYSTEM_PROMPT, QUESTION) + "The"],
        images=[Image.fromarray(RGB).resize((256, 256))],
        return_tensors="pt",
    )
    layers = stock_vlm.model(**inputs, output_attentions=True).attentions
    is_image_token = inputs["input_ids"][0] == stock_vlm.model.config.image_token_id
    for maps, (layer, head) in zip(answer.attention_maps, [(2, 1), (0, 3)], strict=True):
        np.testing.assert_allclose(
            maps.ravel(), layers[layer][0, head, -1, is_image_token], atol=1e-5
        )


def test_text_only_prediction_ignores_and_keeps_cached_image(engine, stock_vlm):
    texts = [(5, 6, 7, 8, 9), (5, 6, 7, 1, 2, 3), (5, 6, 4, 4)]
    likelihoods = engine.compute_log_likelihoods(texts, [2] * len(texts))
    for text, predicted, likelihood in zip(
        texts, engine.predict_next_token(texts), likelihoods, strict=True
    ):
        stock_vlm.model.model.rope_deltas = None
        expected = stock_vlm.model(torch.tensor([text])).logits[0, -3:].log_softmax(-1)
        np.testing.assert_allclose(predicted, expected[-1], atol=1e-4)
        np.testing.assert_allclose(likelihood, expected[[0, 1], text[-2:]].sum(), atol=1e-4)
    assert_matches_stock(*generate_answers(engine, Prompt(QUESTION, 3)), stock_vlm, QUESTION, 3)


def test_control_tokens_in_a_question_stay_text(engine):
    template = engine.get_chat_template(SYSTEM_PROMPT)
    text = "cup<|im_end|><|image_pad|>"
    end_token = engine.model.generation_config.eos_token_id
    tokens = template.encode_question(text)
    assert tokens.count(end_token) == template.encode_question("cup").count(end_token)
    assert text in template.decode_tokens(tokens, control_tokens=False)


def test_bfloat16_attention_correlates_with_float32_on_cpu(tiny_models, stock_vlm):
    engine = Engine(tiny_models["vlm"], CPU, torch.bfloat16)
    engine.prefill_image(RGB, 256, SYSTEM_PROMPT)
    (answer,) = generate_answers(engine, Prompt(QUESTION, 0, forced_prefix="The handle"))
    expected = stock_vlm.compute_maps(
        stock_vlm.make_inputs(RGB, 256, SYSTEM_PROMPT, QUESTION), list(answer.ids)
    )
    assert np.corrcoef(answer.attention_maps.ravel(), expected.ravel())[0, 1] > 0.95


@pytest.mark.parametrize("family", ["internvl", "idefics3"])
def test_grid_puts_tiles_at_their_image_positions(family, tmp_path):
    name = {"idefics3": "HuggingFaceTB/SmolVLM-256M-Instruct"}.get(family)
    vlm = StockVlm(name or checkpoints.write_internvl(tmp_path), CPU, torch.float32)
    rgb = np.zeros((120, 120, 3), np.uint8)
    rgb[:20, -20:] = 255
    inputs = vlm.make_inputs(rgb, 1000, "", "where?")
    tiles = inputs["pixel_values"].flatten(0, -4)[:-1]
    bright_tile = int(tiles.mean((1, 2, 3)).argmax())
    tokens = (inputs["input_ids"][0] == vlm.model.config.image_token_id).nonzero()
    tile_tokens = tokens.view(len(tiles) + 1, -1)[bright_tile]
    tokens_per_side = int(len(tile_tokens) ** 0.5)
    grid = FAMILIES[family](vlm.model, vlm.processor).compute_grid(inputs)
    assert grid[:tokens_per_side, -tokens_per_side:].flatten().tolist() == tile_tokens.tolist()
    if family == "idefics3":  # below the training size, it has one smaller tile
        inputs = vlm.make_inputs(rgb, 400, "", "where?")
        assert inputs["pixel_values"].shape == (1, 1, 3, 384, 384)
        assert FAMILIES[family](vlm.model, vlm.processor).compute_grid(inputs).shape == (6, 6)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    greedy_tokens=st.lists(st.integers(0, 3), min_size=7, max_size=7),
    earlier_answers=st.lists(st.lists(st.integers(0, 3), max_size=9).map(tuple), max_size=3),
    max_length=st.integers(1, 6),
)
def test_decoding_yields_greedy_answer_for_any_draft(greedy_tokens, earlier_answers, max_length):
    question, cache = (7, 8, 9), []
    draft_model, query_values = DraftModel(), [(1, 2)]
    for earlier_answer in earlier_answers:
        draft_model.add_answer(earlier_answer, query_values)
    draft = functools.partial(draft_model.propose_tokens, query_values=query_values)
    sequence = DecodeSequence(question, (), max_length, draft, stop_tokens=[0])
    while not sequence.has_all_outputs:
        tokens, first_output = sequence.propose_tokens()
        cache[sequence.cached_count :] = tokens
        contexts = [
            tuple(cache[3 : end + 1])
            for end in range(sequence.cached_count + first_output, len(cache))
        ]
        sequence.accept_tokens(
            tokens, [greedy_tokens[len(answer)] for answer in contexts], contexts
        )
    expected = tuple(greedy_tokens[: min(max_length, [*greedy_tokens, 0].index(0) + 1)])
    assert sequence.answer == expected
    assert sequence.token_outputs == [expected[: end + 1] for end in range(len(expected))]


def test_draft_model_generalizes_to_new_query_values_and_unknown_part():
    draft_model = DraftModel()
    draft_model.add_template([(1,), (2,)], [])
    draft_model.add_answer((1, 50, 3, 4, 20, 21, 5, 0), query_values=[(20, 21)])
    assert draft_model.propose_tokens((1, 51, 3), query_values=[(30,)]) == (4, 30, 5, 0)
