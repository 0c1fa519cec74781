"""The example store, tested without models."""

import json
import shutil
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tokag_ros.cli.main import main
from tokag_ros.core.errors import MAX_EXAMPLES_PER_PART
from tokag_ros.grounding import BadInput
from tokag_ros.grounding.examples import Example, ExampleStore

FORMAT_1_DIRECTORY = Path(__file__).parent / "examples_format_1"


def make_example(seed):
    object_mask = np.zeros((24, 32), bool)
    object_mask[4:20, 4:28] = True
    rgb = np.random.default_rng(seed).integers(256, size=(24, 32, 3), dtype=np.uint8)
    return Example(rgb, object_mask & (np.arange(32) < 10), object_mask)


def add_ten_examples(directory, first_seed):
    for seed in range(first_seed, first_seed + 10):
        ExampleStore(directory).add_example("hold", f"tool {seed}", make_example(seed))


def run_teach(store, *options):
    return main(["teach", f"--set=examples={store.directory}", *options])


@pytest.fixture
def store(tmp_path):
    return ExampleStore(str(tmp_path / "new" / "examples"))


def test_store_of_format_1_is_read_completely():
    store = ExampleStore(str(FORMAT_1_DIRECTORY))
    (entry,) = store.list_entries()
    stored = store.read_example(entry)
    assert entry[1:] == ("hold", "fixture 12")
    assert 0 < stored.part_mask.sum() < stored.object_mask.sum() < stored.part_mask.size


def test_example_round_trips_and_adding_it_again_is_idempotent(store):
    assert store.list_entries() == []
    entry = store.add_example("hold", "cup", make_example(0))
    assert store.add_example("hold", "cup", make_example(0)) == entry
    assert ExampleStore(str(store.directory)).list_entries() == [entry]
    for name in ("rgb", "part_mask", "object_mask"):
        np.testing.assert_array_equal(
            getattr(store.read_example(entry), name), getattr(make_example(0), name)
        )


@pytest.mark.parametrize("name", ["../../up", "/etc/x", 'a"b\\c', "tasse à café", "con"])
def test_action_and_object_are_never_used_as_paths(store, tmp_path, name):
    entry = store.add_example(name, name, make_example(0))
    assert store.list_entries() == [(entry.name, name, name)]
    assert {path.parent for path in tmp_path.rglob("*.png")} == {store.directory / entry.name}


def test_concurrent_writers_lose_no_example(store):
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        list(pool.map(add_ten_examples, [str(store.directory)] * 2, [0, 10]))
    assert len({store.read_example(entry).rgb.tobytes() for entry in store.list_entries()}) == 20


def test_failed_write_leaves_store_unchanged(store, monkeypatch):
    store.add_example("hold", "cup", make_example(0))
    before = sorted(store.directory.rglob("*")), store.list_entries()

    def raise_disk_full(*_, **__):
        raise OSError("no space left")

    monkeypatch.setattr(Image.Image, "save", raise_disk_full)
    with pytest.raises(OSError, match="no space"):
        store.add_example("hold", "cup", make_example(1))
    assert (sorted(store.directory.rglob("*")), store.list_entries()) == before


@pytest.mark.parametrize(
    "damage",
    [
        Path.unlink,
        lambda path: path.write_bytes(b"text"),
        lambda path: Image.new("L", (32, 24)).save(path),
        lambda path: Image.new("L", (8, 8), 255).save(path),
    ],
)
def test_damaged_example_is_reported_and_can_be_removed(store, capsys, damage):
    damaged_entry, valid_entry = (
        store.add_example("hold", "cup", make_example(seed)) for seed in (0, 1)
    )
    damage(store.directory / damaged_entry.name / "part.png")
    with pytest.raises(BadInput, match=f"{damaged_entry.name}.*damaged"):
        store.read_example(damaged_entry)
    assert run_teach(store, "--list") == 2
    output = capsys.readouterr()
    assert damaged_entry.name in output.err and valid_entry.name in output.out
    assert run_teach(store, "--forget", damaged_entry.name) == run_teach(store, "--list") == 0
    assert (
        store.list_entries() == [valid_entry]
        and not (store.directory / damaged_entry.name).exists()
    )


@pytest.mark.parametrize(
    ("index", "expected_message"),
    [
        ('{"format": 2, "examples": []}', "format 2"),
        ('{"format": 1, "examples": [', "cannot be read"),
        ('{"format": 1, "examples": [{"name": "../x", "action": "a", "object": "b"}]}', "entry"),
        ('{"format": 1, "examples": [{"name": "x"}]}', "entry"),
        (None, "missing"),
    ],
)
def test_damaged_index_is_reported_and_not_overwritten(store, index, expected_message):
    store.add_example("hold", "cup", make_example(0))
    path = store.directory / "index.json"
    path.write_text(index) if index else path.unlink()
    with pytest.raises(BadInput, match=expected_message):
        store.add_example("hold", "cup", make_example(1))
    assert path.read_text() == index if index else not path.exists()


def test_index_with_bom_crlf_and_unnormalized_text_is_read(store):
    entry = store.add_example("cut with", "cup", make_example(0))
    path = store.directory / "index.json"
    path.write_text(path.read_text().replace("cut with", "Cut_With"), "utf-8-sig", newline="\r\n")
    assert store.list_entries() == [entry]


def test_list_reports_directory_missing_from_index(store, capsys):
    entry = store.add_example("hold", "cup", make_example(0))
    shutil.copytree(store.directory / entry.name, store.directory / "copied")
    assert run_teach(store, "--list", "--json") == 2
    assert "copied is not in the index" in json.loads(capsys.readouterr().out)["faults"][0]


def test_forget_by_action_and_object_keeps_other_examples(store):
    entries = [
        store.add_example(action, "cup", make_example(seed))
        for seed, action in enumerate(["hold", "hold", "fill"])
    ]
    assert run_teach(store, "--forget") == run_teach(store, "--forget", "--action=hold") == 2
    assert run_teach(store, "--forget", "--action=Hold", "--object=the cup") == 0
    assert store.list_entries() == entries[2:]


def test_add_rejects_example_beyond_limit_per_part(store):
    for seed in range(MAX_EXAMPLES_PER_PART):
        store.add_example("hold", "cup", make_example(seed))
    with pytest.raises(BadInput, match="limit"):
        store.add_example("hold", "cup", make_example(99))


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ([], "--point or --mask"),
        (["--point", "99", "0"], "outside the 32 x 24 image"),
        (["--point", "5", "5", "--roi", "10", "10", "9", "9"], "outside the roi"),
        (["--mask", "empty.png"], "marks no pixel"),
        (["--mask", "tall.png"], "shape"),
    ],
)
def test_invalid_teach_input_is_rejected_before_models_load(
    store, tmp_path, monkeypatch, capsys, options, expected_message
):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(make_example(0).rgb).save("picture.png")
    Image.new("L", (32, 24)).save("empty.png")
    Image.new("L", (24, 32), 255).save("tall.png")
    request_options = ["--action=hold", "--object=cup", "--set=features=/no/model"]
    assert run_teach(store, "picture.png", *request_options, *options) == 2
    assert expected_message in capsys.readouterr().err and not store.directory.exists()


def test_adding_example_again_keeps_edited_mask(store):
    entry = store.add_example("hold", "cup", make_example(0))
    Image.new("L", (32, 24), 255).save(store.directory / entry.name / "part.png")
    assert store.read_example(store.add_example("hold", "cup", make_example(0))).part_mask.all()
