"""`Grounder.find_placement`, `tokag place` and `tokag eval`, on scenes with known geometry."""

import json
import math

import numpy as np
import pytest
import yaml
from named_scenes import CAMERA, SETTINGS, NamedScene, build_grounder, make_bin, make_block
from obstacle_scenes import make_box
from PIL import Image

import tokag_ros.evaluation.runner
import tokag_ros.grounding
from tokag_ros.cli.main import main
from tokag_ros.grounding import BadInput, InvalidRequest, Status

RADIUS_M = 0.04
SCENE = NamedScene(
    [
        ("mug", make_block(0, 0)),
        ("can", make_block(-0.1, 0.01, (0.04, 0.04, 0.04))),
        ("book", make_block(-0.32, 0.2, (0.2, 0.16, 0.04))),
        ("bin", make_bin(0.35, 0)),
    ]
)


@pytest.fixture(scope="module")
def grounder(tiny_models):
    return build_grounder(tiny_models)


@pytest.fixture
def place(grounder, monkeypatch):
    def find_placement(location, scene=SCENE, has_depth=True, **options):
        options = {"radius_m": RADIUS_M, **scene.get_geometry(has_depth), **options}
        rgb = scene.stub_detector(grounder, monkeypatch)
        return grounder.find_placement(rgb, location, **options)

    return find_placement


def get_positions_m(result, scene=SCENE):
    assert result.status is Status.OK, result.message
    return np.array([region.pose.transform(scene.to_table).position_m for region in result.regions])


def is_clear(scene, position_m, height_m=0.1):
    """Return whether a square prism that is inscribed in the footprint hits nothing."""
    side_m = math.sqrt(2) * RADIUS_M
    prism = make_box(
        position_m + np.array([0, 0, 0.004 + height_m / 2]), (side_m, side_m, height_m)
    )
    return all(prism.compute_penetration_m(box) < 0 for _, item in scene.objects for box in item)


@pytest.mark.parametrize(
    ("location", "height_m", "is_at_location"),
    [
        ("on the table", 0, lambda x, y: True),
        ("on the left side of the table", 0, lambda x, y: x < 0),
        ("on the book", 0.04, lambda x, y: abs(x + 0.32) < 0.1 and abs(y - 0.2) < 0.08),
        ("in the bin", 0.005, lambda x, y: abs(x - 0.35) < 0.1 and abs(y) < 0.1),
        ("left of the mug", 0, lambda x, y: -x > 0.8 * abs(y)),
        ("right of the mug", 0, lambda x, y: x > 0.8 * abs(y)),
        ("in front of the mug", 0, lambda x, y: -y > 0.8 * abs(x)),
        ("behind the mug", 0, lambda x, y: y > 0.8 * abs(x)),
        ("next to the mug", 0, lambda x, y: math.hypot(x, y) < 0.2),
        ("between the mug and the bin", 0, lambda x, y: 0.03 < x < 0.25 and abs(y) < 0.11),
        ("behind the mug and left of the bin", 0, lambda x, y: y > 0 and x < 0.25),
    ],
)
def test_every_pose_rests_at_location_without_collision(place, location, height_m, is_at_location):
    result = place(location)
    for position_m in get_positions_m(result):
        assert position_m[2] == pytest.approx(height_m, abs=0.004)
        assert is_at_location(*position_m[:2]) and is_clear(SCENE, position_m)
    confidences = [region.confidence for region in result.regions]
    assert confidences == sorted(confidences, reverse=True)
    assert result.regions[0].pose.transform(SCENE.to_table).rotation[2, 2] < -0.999
    assert result.heatmap[result.pixel[::-1]] == result.heatmap.max() == 1


@pytest.mark.parametrize(
    "obstacle",
    [
        make_block(0.13, 0.02, (0.12, 0.1, 0.01), base_m=0.15),
        make_block(0.13, 0, (0.07, 0.07, 0.1), has_depth=False),
        make_block(0.13, -0.1, (0.16, 0.02, 0.2)),
    ],
    ids=["overhang", "transparent", "occluder"],
)
def test_covered_or_unseen_space_is_not_free(place, obstacle):
    free_scene, scene = (
        NamedScene(SCENE.objects[:1]),
        NamedScene([*SCENE.objects[:1], ("jar", obstacle)]),
    )
    free_position_m = get_positions_m(place("right of the mug", free_scene))[0]
    assert np.linalg.norm(free_position_m - (0.12, 0, 0)) < 0.03
    for position_m in get_positions_m(place("right of the mug", scene)):
        assert np.linalg.norm(position_m - free_position_m) > 0.08
        assert is_clear(scene, position_m, height_m=0.2)


def test_container_has_opening_even_if_radius_does_not_fit(place):
    result = place("in the bin", radius_m=0.15)
    assert (result.status, result.regions) == (Status.PART_NOT_FOUND, ())
    assert "radius_m is 0.15" in result.message
    opening = result.opening.transform(SCENE.to_table)
    np.testing.assert_allclose(opening.center_m, (0.35, 0, 0.06), atol=0.008)
    assert (opening.radius_m, opening.rim_height_m) == pytest.approx((0.1, 0.06), abs=0.008)
    assert result.with_status(Status.NO_TRANSFORM, "").opening is None


def test_object_in_container_is_not_used_as_support(place):
    scene = NamedScene(
        [("bin", make_bin(0, 0, 0.16)), ("can", make_block(0, 0.01, (0.1, 0.1, 0.03)))]
    )
    assert place("in the bin", scene).status is Status.PART_NOT_FOUND


def test_location_without_depth_gives_table_pixels_and_no_pose(place):
    result = place("left of the mug", has_depth=False)
    assert (result.status, result.position) == (Status.OK, None)
    assert SCENE.get_index(result.pixel) == -1
    assert result.pixel[0] < np.nonzero(SCENE.images[2] == 0)[1].min()


def test_two_instances_are_ambiguous_unless_location_is_between_them(place):
    scene = NamedScene([("mug", make_block(-0.15, 0)), ("mug", make_block(0.15, 0))])
    assert "ambiguous between 2 candidates" in place("left of the mug", scene).message
    assert abs(get_positions_m(place("between the two mugs", scene))[0, 0]) < 0.02
    assert get_positions_m(place("left of the left mug", scene))[0, 0] < -0.2


@pytest.mark.parametrize(
    ("location", "depth_m", "status", "expected_text"),
    [
        ("on the plate", SCENE.images[1], Status.OBJECT_NOT_FOUND, "No 'plate'"),
        ("in the book", SCENE.images[1], Status.PART_NOT_FOUND, "no opening"),
        ("on the can", SCENE.images[1], Status.PART_NOT_FOUND, "largest visible clear radius"),
        ("on the table", SCENE.images[1] * 1000, Status.NO_DEPTH, "in metres"),
        (
            "on the book",
            np.where(SCENE.images[2] == 2, 0, SCENE.images[1]),
            Status.NO_DEPTH,
            "too few",
        ),
    ],
    ids=["absent", "closed", "too_small", "millimetres", "anchor_without_depth"],
)
def test_unusable_location_is_refused_with_cause(place, location, depth_m, status, expected_text):
    result = place(location, depth_m=depth_m)
    assert (result.status, result.regions) == (status, ()) and expected_text in result.message


@pytest.mark.parametrize(
    ("location", "options", "expected_text"),
    [
        ("", {}, "location is empty"),
        ("table", {}, "does not start a relation"),
        ("above the mug", {}, "not a region of a surface"),
        ("on the book and in the bin", {}, "more than one"),
        ("on the table", {"radius_m": math.nan}, "radius_m"),
        ("on the table", {"radius_m": 50}, "radius_m"),
        ("on the table", {"camera": None}, "calibration"),
    ],
)
def test_invalid_argument_raises_with_cause(place, location, options, expected_text):
    with pytest.raises((InvalidRequest, BadInput), match=expected_text):
        place(location, **options)


@pytest.fixture
def scene_files(grounder, tiny_models, monkeypatch, tmp_path):
    """Change to a directory with `SCENE`'s files, and make the commands use `grounder`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    Image.fromarray(SCENE.stub_detector(grounder, monkeypatch)).save("image.png")
    np.save("depth.npy", SCENE.images[1])
    intrinsics = {name: getattr(CAMERA, name) for name in ("fx", "fy", "cx", "cy")}
    (tmp_path / "camera.yaml").write_text(yaml.safe_dump(intrinsics))
    for module in (tokag_ros.grounding, tokag_ros.evaluation.runner):
        monkeypatch.setattr(module, "Grounder", grounder.with_settings)
    values = SETTINGS | tiny_models
    return ["--preset=paper", *(f"--set={name}={value}" for name, value in values.items())]


def test_place_command_prints_opening_and_writes_overlay(scene_files, capsys):
    argv = ["place", "image.png", "--depth=depth.npy", "--camera-info=camera.yaml", *scene_files]
    assert main([*argv, "--location", "in the bin", "--overlay=overlay.png", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["opening"]["radius"] == pytest.approx(0.1, abs=0.008)
    assert (np.array(Image.open("overlay.png")) != SCENE.images[0]).any()
    assert main([*argv, "--location", "in the bin", "--radius=0.2"]) == 1
    assert "rim height 0.06" in capsys.readouterr().out
    assert main([*argv, "--location", "bin"]) == 2


def test_eval_scores_location_rows_and_relations(scene_files, capsys, tmp_path):
    Image.fromarray(SCENE.images[2] == 2).save("book.png")
    (tmp_path / "index.csv").write_text(
        "image,mask,action,object,location,radius_m,depth,camera_info\n"
        "image.png,book.png,,,on the book,0.03,depth.npy,camera.yaml\n"
        "image.png,none,,,on the book,0.3,depth.npy,camera.yaml\n"
        "image.png,none,hold,the mug left of the can,,,depth.npy,camera.yaml\n"
    )
    assert main(["eval", "index.csv", "--json", *scene_files]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["ok_and_right"], report["absent_refused"], report["absent_count"]) == (1, 1, 2)
