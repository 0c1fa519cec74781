"""`Grounder.detect_objects` and `tokag detect` on rendered scenes, with stub SAM and OWL-ViT."""

import json
from types import SimpleNamespace

import named_scenes
import numpy as np
import pytest
import yaml
from named_scenes import CAMERA, NamedScene, make_block
from PIL import Image

import tokag_ros.grounding
from tokag_ros.cli.main import main
from tokag_ros.core.errors import MAX_NAMES, MAX_OBJECTS, MAX_OBJECTS_PER_NAME
from tokag_ros.geometry.masks import compute_box_xyxy
from tokag_ros.grounding import BadInput, Cancelled, InvalidRequest, Status
from tokag_ros.models.detections import Boxes, compute_ious

SIZES_M = (0.12, 0.05, 0.07), (0.05, 0.04, 0.1), (0.06, 0.06, 0.06)
SCENE = NamedScene(
    [
        ("box", make_block(-0.15, 0.0, SIZES_M[0])),
        ("can", make_block(0.0, 0.05, SIZES_M[1])),
        ("can", make_block(0.15, -0.05, SIZES_M[2])),
    ]
)
RGBD_OPTIONS = ["--depth", "depth.npy", "--camera-info", "camera.yaml"]


def make_grid_scene(count):
    positions_m = [(0.08 * (index % 7 - 3), 0.09 * (index // 7 - 2)) for index in range(count)]
    return NamedScene([("can", make_block(*xy, (0.04, 0.04, 0.04))) for xy in positions_m])


def find_boxes(indices):
    """Return the values of the index image `indices` from 0 up, and their boxes as fractions."""
    values = np.unique(indices[indices >= 0])
    boxes_px = np.reshape([compute_box_xyxy(indices == value) for value in values], (-1, 4))
    return values, boxes_px / (indices.shape[::-1] * 2)


@pytest.fixture(scope="module")
def grounder(tiny_models):
    return named_scenes.build_grounder(tiny_models)


@pytest.fixture
def stub_models(grounder, monkeypatch):
    """Return a function that stubs the models for a scene, and returns the image of that scene.

    The red channel holds each pixel's object index plus one, so the stubs work on any crop.
    """

    def stub_scene(scene, objectness=0.1):
        def get_indices(rgb):
            return rgb[..., 0].astype(int) - 1

        def segment_box(rgb, box_xyxy):
            values, boxes_xyxy = find_boxes(get_indices(rgb))
            ious = compute_ious(boxes_xyxy, box_xyxy)
            value = values[ious.argmax()] if ious.max(initial=0) > 0.2 else -1
            logits = np.where(get_indices(rgb) == value, 5, -5).astype(np.float32)
            return np.stack([logits] * 3), np.full(3, 0.95, np.float32)

        def detect_texts(rgb, texts):
            boxes_xyxy = [(0, 0, 0, 0), *find_boxes(get_indices(rgb))[1]]
            scores = np.float32([0] + [objectness] * (len(boxes_xyxy) - 1))
            return [Boxes(np.float32(boxes_xyxy), scores)] * len(texts)

        def detect_object(rgb, name):
            values, boxes_xyxy = find_boxes(get_indices(rgb))
            scores = [0.9 * (scene.objects[value][0] in name) for value in values]
            return Boxes(np.float32(boxes_xyxy), np.float32(scores))

        models = grounder.models
        monkeypatch.setattr(models, "outliner", SimpleNamespace(segment_box=segment_box))
        monkeypatch.setattr(models, "proposal_detector", SimpleNamespace(detect_texts=detect_texts))
        monkeypatch.setattr(models.segmenter, "detect_object", detect_object)
        return np.dstack([np.uint8(scene.images[2] + 1), scene.images[0][..., 1:]])

    return stub_scene


def get_scene_indices(scene, objects):
    return [int(np.median(scene.images[2][item.mask])) for item in objects]


def test_without_names_every_object_has_mask_position_and_extent(grounder, stub_models):
    objects = grounder.detect_objects(stub_models(SCENE), **SCENE.get_geometry())
    assert objects.status is Status.OK
    objects = objects.transform(SCENE.to_table)
    indices = get_scene_indices(SCENE, objects)
    assert sorted(indices) == [0, 1, 2]
    for index, item in zip(indices, objects, strict=True):
        assert np.mean(item.mask[SCENE.images[2] == index]) > 0.95
        assert (item.label, item.box_xyxy) == ("", compute_box_xyxy(item.mask))
        center_m = [(-0.15, 0.0, 0.035), (0.0, 0.05, 0.05), (0.15, -0.05, 0.03)][index]
        np.testing.assert_allclose(item.position_m, center_m, atol=0.01)
        np.testing.assert_allclose(item.extent_m, SIZES_M[index], atol=0.015)
    np.testing.assert_allclose(objects.surface.plane, (0, 0, 1, 0), atol=0.01)
    assert np.mean(SCENE.images[2][objects.surface.mask] == -1) > 0.99


def test_stacked_object_keeps_its_own_height(grounder, stub_models):
    top = make_block(0, 0, (0.05, 0.05, 0.04), base_m=0.08)
    scene = NamedScene([("box", make_block(0, 0, (0.12, 0.12, 0.08))), ("can", top)])
    objects = grounder.detect_objects(stub_models(scene), **scene.get_geometry())
    heights_m = sorted(item.extent_m[2] for item in objects)
    np.testing.assert_allclose(heights_m, (0.04, 0.08), atol=0.012)


def test_object_without_a_detector_box_is_listed_from_depth(grounder, stub_models):
    objects = grounder.detect_objects(stub_models(SCENE, objectness=0), **SCENE.get_geometry())
    assert sorted(get_scene_indices(SCENE, objects)) == [0, 1, 2]


def test_flat_pattern_on_the_surface_is_not_listed(grounder, stub_models):
    scene = NamedScene(
        [("can", make_block(0.1, 0)), ("card", make_block(-0.1, 0, (0.1, 0.1, 0.001)))]
    )
    objects = grounder.detect_objects(stub_models(scene), **scene.get_geometry())
    assert get_scene_indices(scene, objects) == [0]


def test_empty_surface_is_ok_with_no_objects(grounder, stub_models):
    scene = NamedScene([("card", make_block(0, 0, (0.1, 0.1, 0.001)))])
    objects = grounder.detect_objects(stub_models(scene), **scene.get_geometry())
    assert (objects.status, len(objects)) == (Status.OK, 0) and objects.surface


def test_names_give_each_instance_once_and_report_absent_names(grounder, stub_models):
    objects = grounder.detect_objects(stub_models(SCENE), ["Can", "tin can", "box", "banana"])
    labels = dict(
        zip(get_scene_indices(SCENE, objects), (item.label for item in objects), strict=True)
    )
    assert (len(objects), labels) == (3, {0: "box", 1: "can", 2: "can"})
    assert objects.status is Status.OK and "'banana'" in objects.message
    assert (objects.surface, objects[0].position_m, objects[0].extent_m) == (None, None, None)


def test_name_object_lists_what_the_other_names_leave(grounder, stub_models):
    objects = grounder.detect_objects(stub_models(SCENE), ["object", "box"], **SCENE.get_geometry())
    assert sorted(item.label for item in objects) == ["box", "object", "object"]


def test_absent_name_gives_object_not_found(grounder, stub_models):
    objects = grounder.detect_objects(stub_models(SCENE), ["banana"])
    assert (objects.status, len(objects)) == (Status.OBJECT_NOT_FOUND, 0)


def test_roi_of_an_object_selects_it_in_later_requests(grounder, stub_models):
    rgb, geometry = stub_models(SCENE), SCENE.get_geometry()
    item = grounder.detect_objects(rgb, ["can"])[1]
    again = grounder.detect_objects(rgb, roi=item.roi, **geometry)
    assert get_scene_indices(SCENE, again) == get_scene_indices(SCENE, [item])
    assert item.mask[grounder.ground(rgb, "hold", "object", roi=item.roi).pixel[::-1]]


def test_grasps_lie_on_their_own_object(grounder, stub_models):
    objects = grounder.detect_objects(stub_models(SCENE), grasps=2, **SCENE.get_geometry())
    assert objects.gripper == grounder.settings.gripper
    for item in objects:
        assert 1 <= len(item.grasps) <= 2, item.why_no_grasp
        assert np.linalg.norm(item.grasps[0].position_m - item.position_m) < 0.07


def test_grasps_without_depth_give_the_reason(grounder, stub_models):
    (item,) = grounder.detect_objects(stub_models(SCENE), ["box"], grasps=1)
    assert not item.grasps and "depth" in item.why_no_grasp


@pytest.mark.parametrize(
    ("geometry", "cause"),
    [
        ({}, "has no depth"),
        ({"depth_m": np.zeros((CAMERA.height, CAMERA.width)), "camera": CAMERA}, "no large plane"),
    ],
)
def test_without_names_or_surface_gives_no_depth(grounder, stub_models, geometry, cause):
    objects = grounder.detect_objects(stub_models(SCENE), **geometry)
    assert objects.status is Status.NO_DEPTH and cause in objects.message


@pytest.mark.parametrize(("names", "limit"), [([], MAX_OBJECTS), (["can"], MAX_OBJECTS_PER_NAME)])
def test_more_objects_than_the_limit_are_refused(grounder, stub_models, names, limit):
    scene = make_grid_scene(limit + 1)
    objects = grounder.detect_objects(stub_models(scene), names, **scene.get_geometry())
    assert objects.status is Status.INVALID_REQUEST and f"limit of {limit}" in objects.message


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"names": "can"}, InvalidRequest, "list of names"),
        ({"names": None}, InvalidRequest, "list of names"),
        ({"names": [" "]}, InvalidRequest, "empty"),
        ({"names": ["can"] * (MAX_NAMES + 1)}, InvalidRequest, f"limit is {MAX_NAMES}"),
        ({"grasps": -1}, InvalidRequest, "grasps"),
        ({"roi": (-20, 0, 10, 10)}, InvalidRequest, "no pixel"),
        ({"depth_m": np.ones((CAMERA.height, CAMERA.width))}, BadInput, "calibration"),
        ({"names": ["can"], "cancelled": lambda: True}, Cancelled, None),
    ],
)
def test_invalid_or_cancelled_request_raises(grounder, stub_models, arguments, error, text):
    with pytest.raises(error, match=text):
        grounder.detect_objects(stub_models(SCENE), **arguments)


@pytest.fixture
def frame_files(grounder, stub_models, tmp_path, monkeypatch):
    """Write the scene into the working directory, and make the commands use `grounder`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tokag_ros.grounding, "Grounder", lambda _: grounder, raising=False)
    Image.fromarray(stub_models(SCENE)).save("image.png")
    np.save("depth.npy", SCENE.images[1])
    keys = "width", "height", "fx", "fy", "cx", "cy"
    (tmp_path / "camera.yaml").write_text(yaml.dump({key: getattr(CAMERA, key) for key in keys}))


@pytest.mark.usefixtures("frame_files")
def test_detect_command_writes_json_masks_and_overlay(capsys):
    outputs = ["--json", "--masks", "masks.npy", "--overlay", "overlay.png"]
    assert main(["detect", "image.png", *RGBD_OPTIONS, *outputs]) == 0
    objects = json.loads(capsys.readouterr().out)["objects"]
    masks = np.load("masks.npy")
    assert [item["box_xyxy"] for item in objects] == [list(compute_box_xyxy(m)) for m in masks]
    assert len(objects) == 3 and all(item["position"] for item in objects)
    assert np.not_equal(Image.open("overlay.png"), Image.open("image.png"))[masks[0]].any()


@pytest.mark.usefixtures("frame_files")
@pytest.mark.parametrize(
    ("options", "exit_code", "text"),
    [
        (["--object", "box", "--grasps", "1", *RGBD_OPTIONS], 0, "grasp 1"),
        (["--object", "banana"], 1, "OBJECT_NOT_FOUND"),
        ([], 2, "without --object needs depth"),
    ],
)
def test_detect_command_exit_code_follows_status(capsys, options, exit_code, text):
    assert main(["detect", "image.png", *options]) == exit_code
    assert text in "".join(capsys.readouterr())


@pytest.mark.usefixtures("frame_files")
@pytest.mark.parametrize(("mode", "matched_count"), [("unnamed", 2), ("named", 1)])
def test_eval_list_counts_matched_objects(tmp_path, capsys, mode, matched_count):
    lines = ["image,mask,action,object,depth,camera_info,object_mask"]
    for index, name in enumerate(["bowl", "can"]):  # the box has a wrong name, and one can no row
        Image.fromarray(SCENE.images[2] == index).save(f"{index}.png")
        lines.append(f"image.png,{index}.png,hold,{name},depth.npy,camera.yaml,{index}.png")
    (tmp_path / "index.csv").write_text("\n".join(lines))
    assert main(["eval", "index.csv", "--list", mode, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["matched"], report["recall"]) == (matched_count, matched_count / 2)
    assert report["listed"] == matched_count + 1
