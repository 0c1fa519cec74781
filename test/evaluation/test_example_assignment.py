"""Tests how few-shot examples are assigned to cases, and how they affect the cache key."""

import pytest

from tokag_ros.evaluation.cache import compute_case_key
from tokag_ros.evaluation.datasets import Case, DatasetError, assign_examples
from tokag_ros.evaluation.metrics import EvaluationProtocol


@pytest.fixture
def cases(tmp_path):
    """Return four cup cases, of which the first two have identical files, and one axe case."""
    contents_by_name = {"a": "1", "copy": "1", "b": "2", "c": "3"}
    for name, content in contents_by_name.items():
        (tmp_path / name).write_text(content)
    cup_cases = [Case(tmp_path / name, tmp_path / name, "hold", "cup") for name in contents_by_name]
    return [*cup_cases, Case(tmp_path / "a", tmp_path / "a", "hold", "axe")]


def test_examples_exclude_own_image_and_its_copies(cases):
    assigned_cases = assign_examples(cases, 5)
    assert [len(case.examples) for case in assigned_cases] == [2, 2, 2, 2]
    assert all(
        example.image_path.read_text() != case.image_path.read_text()
        for case in assigned_cases
        for example in case.examples
    )
    with pytest.raises(DatasetError, match="two images"):
        assign_examples(cases[:2], 1)


def test_cache_key_depends_on_examples_and_teaching_method(cases):
    one_example_case, two_example_case = (assign_examples(cases, count)[0] for count in (1, 2))
    keys = [
        compute_case_key("", case, EvaluationProtocol())
        for case in (cases[0], one_example_case, two_example_case)
    ]
    keys.append(compute_case_key("", one_example_case, EvaluationProtocol(teach_by_click=True)))
    assert len(set(keys)) == 4
