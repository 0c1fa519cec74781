"""The example store under manual edits, links and SIGKILL."""

import itertools
import json
import os
import shutil
import signal
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
from PIL import Image

from tokag_ros.cli.main import main
from tokag_ros.grounding import BadInput
from tokag_ros.grounding.examples import Example, ExampleStore

MASK = np.pad(np.ones((8, 8), bool), 12)
EXAMPLE = Example(np.zeros((32, 32, 3), np.uint8), MASK, MASK)


@pytest.fixture
def store(tmp_path):
    store = ExampleStore(str(tmp_path / "examples"))
    store.add_example("hold", "mug", EXAMPLE)
    return store


@pytest.fixture
def directory(store):
    return store.directory / store.list_entries()[0].name


def run_teach(store, *options):
    return main(["teach", f"--set=examples={store.directory}", *options])


def replace_in_index(store, old, new):
    path = store.directory / "index.json"
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize("missing_name", ["picture.png", "object.png", "overlay.jpg"])
def test_teaching_again_restores_missing_file_and_keeps_edits(store, directory, missing_name):
    Image.new("L", (32, 32), 255).save(directory / "part.png")
    (directory / "part.xcf").write_text("source")
    (directory / missing_name).unlink()
    assert store.read_example(store.add_example("hold", "mug", EXAMPLE)).part_mask.all()
    assert (directory / missing_name).exists()
    assert (directory / "part.xcf").read_text() == "source"


def test_teaching_again_keeps_each_invalid_file_as_backup(store, directory):
    for backup_name, side in (("part.png.bak", 8), ("part.png.bak2", 16)):
        Image.new("L", (side, side), 255).save(directory / "part.png")
        edited = (directory / "part.png").read_bytes()
        np.testing.assert_array_equal(
            store.read_example(store.add_example("hold", "mug", EXAMPLE)).part_mask, MASK
        )
        assert (directory / backup_name).read_bytes() == edited


def test_index_keeps_extra_keys_spelling_and_order_through_writes(store):
    replace_in_index(store, '"mug"', '"The_Mug", "note": {"robots": [2, "ü"]}')
    replace_in_index(store, '"format"', '"owner": "cell 4", "format"')
    expected = json.loads((store.directory / "index.json").read_bytes())
    other = store.add_example("hold", "cup", EXAMPLE)
    store.add_example("hold", "mug", EXAMPLE)
    store.remove_examples(lambda entry: entry == other)
    assert json.loads((store.directory / "index.json").read_bytes()) == expected


def test_entry_edited_to_have_an_article_is_listed_and_selected(store, directory, capsys):
    replace_in_index(store, '"mug"', '"the mug"')
    assert store.list_entries() == [(directory.name, "hold", "mug")]
    assert run_teach(store, "--list") == 0
    assert directory.name in capsys.readouterr().out
    assert run_teach(store, "--forget", directory.name) == 0
    assert store.list_entries() == []


def test_teaching_again_keeps_a_renamed_entry(store):
    replace_in_index(store, '"mug"', '"beaker"')
    store.add_example("hold", "mug", EXAMPLE)
    assert [entry.object for entry in store.list_entries()] == ["beaker", "mug"]
    store.remove_examples(lambda entry: entry.object == "mug")
    assert store.read_example(*store.list_entries()).part_mask.any()


def test_renamed_directory_with_spaces_is_read(store, directory):
    directory.rename(store.directory / "blue mug (2)")
    replace_in_index(store, directory.name, "blue mug (2)")
    assert run_teach(store, "--list") == 0


@pytest.mark.parametrize("addition", ['"examples": [], "format"', '"format": 1, "format"'])
def test_duplicate_index_key_is_refused_and_not_overwritten(store, addition):
    replace_in_index(store, '"format"', addition)
    with pytest.raises(BadInput, match="given twice"):
        store.add_example("hold", "cup", EXAMPLE)
    assert addition in (store.directory / "index.json").read_text()


@pytest.mark.parametrize("is_dangling", [False, True])
def test_forgetting_a_link_removes_only_the_link(store, directory, tmp_path, is_dangling):
    shared = directory.rename(tmp_path / "shared")
    directory.symlink_to(tmp_path / "unmounted" if is_dangling else shared)
    assert run_teach(store, "--forget", directory.name) == run_teach(store, "--list") == 0
    assert not directory.is_symlink()
    assert len(list(shared.iterdir())) == 4


def test_forgetting_keeps_a_directory_that_another_entry_links_to(store, directory):
    alias = store.add_example("hold", "cup", EXAMPLE)
    shutil.rmtree(store.directory / alias.name)
    (store.directory / alias.name).symlink_to(directory.name)
    assert run_teach(store, "--forget", directory.name) == run_teach(store, "--list") == 0


def test_forgetting_keeps_added_files_and_reports_them(store, directory, capsys):
    (directory / "part.xcf").write_text("source")
    assert run_teach(store, "--forget", directory.name) == run_teach(store, "--list") == 0
    assert [path.name for path in directory.iterdir()] == ["part.xcf"]
    assert f"kept {directory}" in capsys.readouterr().err


def test_write_keeps_an_unlisted_directory_that_the_user_copied(store, directory):
    shutil.copytree(directory, store.directory / "copied")
    store.add_example("hold", "cup", EXAMPLE)
    assert store.find_unlisted() == ["copied"]


def run_until_killed(store, operation, step_index):
    """Run `operation` and never return: SIGKILL before file system call `step_index`, or exit."""
    steps = itertools.count()

    def kill_at_step(event, _arguments):
        is_write = event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir")
        if is_write and next(steps) == step_index:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.addaudithook(kill_at_step)
        if operation == "add":
            store.add_example("hold", "cup", EXAMPLE)
        else:
            store.remove_examples(lambda _: True)
    finally:
        os._exit(0)


def create_killed_stores(template_directory, operation):
    """Return one copy of the store for each step at which `operation` can be killed."""
    stores = []
    for step_index in itertools.count():
        store = ExampleStore(
            shutil.copytree(template_directory, f"{template_directory}{step_index}")
        )
        if not (process_id := os.fork()):
            run_until_killed(store, operation, step_index)
        if not os.WIFSIGNALED(os.waitpid(process_id, 0)[1]):
            return stores
        stores.append(store)


@pytest.mark.parametrize("operation", ["add", "forget"])
def test_sigkill_at_any_step_leaves_valid_store_that_next_write_cleans(store, operation):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:  # a process that is safe to fork
        killed_stores = pool.submit(create_killed_stores, store.directory, operation).result()
    assert len(killed_stores) > 5
    for killed_store in killed_stores:
        assert run_teach(killed_store, "--list") == 0
        killed_store.add_example("fill", "jug", EXAMPLE)
        expected_names = {"index.json", *(entry.name for entry in killed_store.list_entries())}
        assert {path.name for path in killed_store.directory.iterdir()} == expected_names
        assert run_teach(killed_store, "--list") == 0
