"""Tests loading cases from a CSV index and from AGD20K's layout."""

import shutil

import pytest
from PIL import Image

from tokag_ros.evaluation.datasets import Case, DatasetError, load_cases

HEADER = "image,mask,action,object\n"
ROW = "a.png,masks/left.png,cut with,knife\n"


def load_index(dataset_directory, text, **options):
    (dataset_directory / "index.csv").write_bytes(text.encode())
    return load_cases(dataset_directory / "index.csv", **options)


@pytest.mark.parametrize(
    "text",
    [
        HEADER + ROW,
        "\ufeff" + (HEADER + ROW).replace("\n", "\r\n"),
        "sep=;\n" + (HEADER + ROW).replace(",", ";"),
        (HEADER + ROW).replace(",", "\t"),
        (HEADER + ROW).replace(",", " , "),
        "My knives\n\n" + HEADER.title() + ",,,\n# checked\n" + ROW + "\n\n",
        '"image";"mask";"action";"object"\n"a.png";"masks/left.png";"cut with";"knife"',
        HEADER + HEADER + ROW.replace("/", "\\"),
        'note,object,action,mask,image,depth\n"a, b", "Knife",Cut_With,masks/left.png,a.png\n',
    ],
)
def test_index_dialects_load_identical_case(dataset_directory, text):
    expected = Case(
        dataset_directory / "a.png", dataset_directory / "masks/left.png", "cut with", "knife"
    )
    assert load_index(dataset_directory, text) == [expected]
    assert load_cases(dataset_directory) == [expected]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "needs a header"),
        (HEADER, "no cases"),
        (HEADER.replace("action", "verb") + ROW, r"lacks action\.$"),
        ("mask," + HEADER, "two columns named mask"),
        (HEADER + ROW + "a.png,masks/left.png,,cup\n", "line 3: The row has no value for action"),
        (
            HEADER + ROW.replace("knife", "knife, large"),
            "line 2: The row has 5 cells, but the header has 4",
        ),
        (HEADER + ROW.replace("a.png", "missing.png"), "line 2: .*missing.png: No such file"),
        (HEADER + ROW.replace("a.png", "index.csv"), "line 2: .*not an image"),
        (HEADER + ROW.replace("masks/left", "empty"), "has no foreground pixel"),
        (HEADER + ROW.replace("masks/left", "tall"), "20 x 40, which is not the aspect ratio"),
        (HEADER + ROW.replace("knife", "k" * 999), "line 2: object is 999 characters"),
        ("depth," + HEADER + "a.png," + ROW, "16-bit millimetres"),
    ],
)
def test_invalid_index_error_includes_line_and_cause(dataset_directory, text, expected_message):
    Image.new("L", (40, 20)).save(dataset_directory / "empty.png")
    Image.new("L", (20, 40), 1).save(dataset_directory / "tall.png")
    with pytest.raises(DatasetError, match=expected_message):
        load_index(dataset_directory, text)


@pytest.mark.parametrize(
    ("notes", "line_number"),
    [
        (["", '"worn', "", ""], 3),
        (["", "", "", '"worn'], 5),
        (['"worn', "", '"new', ""], 2),
        (['"worn', 'blade of 5"', "", ""], 2),
        (['"two\nlines"', '"worn', *[""] * 5000], 4),
    ],
)
def test_unclosed_quote_in_ignored_column_reports_its_line(dataset_directory, notes, line_number):
    rows = [f"{ROW.strip()},{note}\n" for note in notes]
    with pytest.raises(DatasetError, match=f"line {line_number}: The row is not valid CSV"):
        load_index(dataset_directory, f"{HEADER.strip()},note\n" + "".join(rows))


def test_ignored_column_accepts_quotes_and_line_breaks(dataset_directory):
    notes = ['"old, worn, bent, dull\nsee a.png"', 'a 5" blade', '"said ""no""" ']
    rows = [f"{ROW.strip()},{note}\n" for note in notes]
    assert len(load_index(dataset_directory, f"{HEADER.strip()},note\n" + "".join(rows))) == 3


def test_limit_skips_validation_of_later_rows(dataset_directory):
    assert len(load_index(dataset_directory, HEADER + ROW + ROW + "broken\n", limit=2)) == 2


def test_require_parts_rejects_index_without_part_column(dataset_directory):
    with pytest.raises(DatasetError, match="`part` column"):
        load_index(dataset_directory, HEADER + ROW, require_parts=True)


def test_agd20k_layout_pairs_images_and_masks_by_stem(dataset_directory, caplog):
    root = dataset_directory / "Seen/testset"
    image_directory, mask_directory = (
        root / "egocentric/cut_with/bread_knife",
        root / "GT/cut_with/bread_knife",
    )
    image_directory.mkdir(parents=True)
    mask_directory.mkdir(parents=True)
    for name in ("1.JPG", "unlabelled.jpg"):
        Image.open(dataset_directory / "a.png").save(image_directory / name)
    shutil.copy(dataset_directory / "masks/left.png", mask_directory / "1.png")
    (mask_directory / "._1.png").touch()
    (mask_directory / "Thumbs.db").touch()

    assert load_cases(root) == [
        Case(image_directory / "1.JPG", mask_directory / "1.png", "cut with", "bread knife")
    ]
    assert "unlabelled.jpg" in caplog.text
    with pytest.raises(DatasetError, match=r"did you mean .*testset"):
        load_cases(dataset_directory)
    (image_directory / "1.JPG").unlink()
    with pytest.raises(DatasetError, match="has no image"):
        load_cases(root)
