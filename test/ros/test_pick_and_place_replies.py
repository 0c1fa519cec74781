"""The messages for detections, placements and constrained grasps, from fixed results."""

import math

import pytest
from rclpy.serialization import serialize_message
from stub_grounder import (
    DOOR,
    GRASPS,
    OBJECTS,
    PLACEMENT,
    SETTINGS,
    StubGrounder,
    lookup_fixed_transform,
    process_bar_frame,
)

from tokag_ros.core.errors import StatusError
from tokag_ros.core.object_list import ObjectList
from tokag_ros.grounding import Status
from tokag_ros.ros.camera.frames import Stream
from tokag_ros.ros.conversions.messages import (
    build_instance_messages,
    build_opening_messages,
    parse_vector,
)
from tokag_ros.ros.conversions.outputs import (
    OUTPUT_TYPES,
    build_output_messages,
    build_result_message,
)
from tokag_ros.ros.processing import AffordanceRequest, DetectionRequest, PlacementRequest

DETECT = DetectionRequest(("mug",), grasp_count=1, target_frame="base", include_images=True)
PLACE = PlacementRequest("in the mug", target_frame="base")
GRASP = AffordanceRequest("hold", "mug", grasp_count=1, approach=(2, 0, 0), target_frame="wall")


def raise_no_transform(*_):
    raise StatusError(Status.NO_TRANSFORM, "not connected")


def test_scene_has_boxes_grasps_and_plane_in_the_target_frame():
    scene = build_result_message(process_bar_frame(StubGrounder(OBJECTS), DETECT))
    item, (surface,) = scene.objects[0], scene.surface
    assert (scene.status, scene.header.frame_id, item.label) == (Status.OK, "camera", "mug")
    assert {part.pose.header.frame_id for part in (item, item.grasps[0], surface)} == {"base"}
    assert parse_vector(item.pose.pose.position) == pytest.approx([0.9, 0, 0.03])
    assert item.pose.pose.orientation.w == pytest.approx(1)
    assert parse_vector(item.extent) == pytest.approx([0.08, 0.04, 0.06])
    assert parse_vector(item.grasps[0].pose.pose.position) == pytest.approx([0.9, 0, 0.04])
    assert surface.plane == pytest.approx([0, 0, 1, 0])
    assert (item.roi.x_offset, item.roi.y_offset, item.roi.width, item.roi.height) == (
        5,
        40,
        40,
        30,
    )
    assert (item.mask.width, item.mask.height, set(item.mask.data)) == (40, 30, {255})
    assert surface.mask.width == scene.depth.width == scene.camera_info.width == 160


@pytest.mark.parametrize(
    ("options", "expected_status"),
    [
        ({"lookup": raise_no_transform}, Status.NO_TRANSFORM),
        ({"omitted_stream": Stream.DEPTH}, Status.NO_DEPTH),
    ],
)
def test_scene_without_depth_or_transform_has_only_image_boxes(options, expected_status):
    scene = build_result_message(process_bar_frame(StubGrounder(OBJECTS), DETECT, **options))
    assert (scene.status, scene.surface) == (expected_status, [])
    assert [item.roi.x_offset for item in scene.objects] == [5, 115]
    assert all(math.isnan(item.pose.pose.position.x) and not item.grasps for item in scene.objects)


def test_unnamed_detection_without_depth_reports_why_the_frame_has_none():
    grounder = StubGrounder(ObjectList(Status.NO_DEPTH, "depth_m is None"))
    result = process_bar_frame(grounder, DetectionRequest(), omitted_stream=Stream.DEPTH).result
    assert result.status is Status.NO_DEPTH and "sets image without depth" in result.message


@pytest.mark.parametrize("status", [Status.OK, Status.PART_NOT_FOUND])
def test_opening_is_in_the_target_frame_or_absent(status):
    grounder = StubGrounder(PLACEMENT.with_status(status, ""))
    (opening,) = build_opening_messages(process_bar_frame(grounder, PLACE))
    assert opening.center.header.frame_id == "base"
    assert parse_vector(opening.center.point) == pytest.approx([1.1, 0, 0.06])
    assert parse_vector(opening.normal) == pytest.approx([0, 0, 1])
    reply = process_bar_frame(grounder, PLACE, raise_no_transform)
    assert (reply.result.status, build_opening_messages(reply)) == (Status.NO_TRANSFORM, [])


def test_placement_on_a_configured_plane_gives_no_depth():
    settings = SETTINGS.replace(range_source="plane", plane=(0, 0, 1, -0.5))
    result = process_bar_frame(StubGrounder(PLACEMENT), PLACE, settings=settings).result
    assert result.status is Status.NO_DEPTH and result.pixel and "range_source" in result.message


def test_approach_is_rotated_to_the_optical_frame_even_if_tf_arrives_during_inference():
    lookups = iter([raise_no_transform])
    for lookup in (
        lookup_fixed_transform,
        lambda *arguments: next(lookups, lookup_fixed_transform)(*arguments),
    ):
        grounder = StubGrounder(GRASPS)
        assert process_bar_frame(grounder, GRASP, lookup).result.status is Status.OK
        assert grounder.calls[-1]["approach"] == pytest.approx((0, 0, 2))


def test_every_instance_has_grasps_in_the_target_frame_or_a_cause():
    instances = build_instance_messages(process_bar_frame(StubGrounder(GRASPS), GRASP))
    summary = [(item.instance, len(item.grasps), item.why_no_grasp) for item in instances]
    assert summary == [(0, 1, ""), (1, 0, "too wide"), (2, 1, "")]
    assert parse_vector(instances[2].grasps[0].pose.pose.position) == pytest.approx([0.46, -0.1, 0])


@pytest.mark.parametrize(
    ("result", "query", "expected_topics", "expected_counts"),
    [
        (OBJECTS, DETECT, {"scene"}, {"surface": 1, "objects": 2, "label": 2, "best grasp": 2}),
        (PLACEMENT, PLACE, {"affordance", "peak", "points"}, {"placement": 1, "opening": 1}),
        (GRASPS, GRASP, {"affordance", "peak", "points"}, {"extent": 3, "best grasp": 2}),
        (DOOR, GRASP, {"affordance", "peak", "points"}, {"articulation": 2}),
    ],
    ids=["detection", "placement", "grasps", "articulation"],
)
def test_outputs_have_distinct_markers_in_the_target_frame(
    result, query, expected_topics, expected_counts
):
    reply = process_bar_frame(StubGrounder(result), query)
    messages = build_output_messages(reply, build_result_message(reply), OUTPUT_TYPES)
    assert (
        messages.keys() == {"markers", "overlay", "records", "extended_requests"} | expected_topics
    )
    assert all(map(serialize_message, messages.values()))
    markers = messages["markers"].markers
    assert {marker.header.frame_id for marker in markers} == {query.target_frame}
    assert len({(marker.ns, marker.id) for marker in markers}) == len(markers)
    namespaces = [marker.ns for marker in markers]
    assert {name: namespaces.count(name) for name in expected_counts} == expected_counts
