"""Selects the colour, depth and CameraInfo topics of a bag."""

import shutil

import numpy as np
import pytest
from bag_files import DEPTH_TOPIC, IMAGE_TOPIC, INFO_TOPIC, write_bag
from camera_messages import (
    make_camera_info,
    make_color_image,
    make_compressed_depth,
    make_compressed_image,
    make_depth_image,
    make_image,
    make_rgb,
)
from sensor_msgs.msg import CompressedImage, PointCloud2
from std_msgs.msg import String

from tokag_ros.ros.bags.reader import Bag, BagError
from tokag_ros.ros.bags.topics import find_topics
from tokag_ros.ros.camera.frames import Stream

CAMERA_MESSAGES = {
    IMAGE_TOPIC: make_color_image(),
    DEPTH_TOPIC: make_depth_image(),
    INFO_TOPIC: make_camera_info(),
}


@pytest.fixture
def select_topics(tmp_path):
    """List the topics that `find_topics` selects from a bag with one message on each topic."""

    def select_from_messages(messages, range_source="depth", **topics_by_stream):
        shutil.rmtree(tmp_path / "bag", ignore_errors=True)
        records = [(topic, 1, message) for topic, message in messages.items()]
        requested_topics = {Stream(name): topic for name, topic in topics_by_stream.items()}
        with Bag(write_bag(tmp_path / "bag", records)) as bag:
            return list(find_topics(bag, requested_topics, range_source).values())

    return select_from_messages


def test_color_camera_is_selected_among_driver_and_node_topics(select_topics):
    rgb, depth_mm = make_rgb(), np.ones((2, 2), np.uint16)
    jpeg_topic, png_depth_topic = f"{IMAGE_TOPIC}/compressed", f"{DEPTH_TOPIC}/compressedDepth"
    messages = CAMERA_MESSAGES | {
        jpeg_topic: make_compressed_image(rgb, ".jpg", "rgb8; jpeg compressed bgr8"),
        png_depth_topic: make_compressed_depth(depth_mm, "16UC1; compressedDepth png"),
        "/cam/aligned/camera_info": make_camera_info(),
        "/cam/depth/image_rect_raw": make_depth_image(1, "depth_frame"),
        "/cam/depth/camera_info": make_camera_info(1, "depth_frame"),
        "/cam/infra1/image_rect_raw": make_image(rgb[..., 0], "mono8", 1, "infra"),
        "/tokag/overlay": make_color_image(),
        "/tokag/heatmap": make_image(np.ones((2, 2), np.float32), "32FC1"),
        "/chatter": String(),
    }
    assert select_topics(messages) == [IMAGE_TOPIC, DEPTH_TOPIC, INFO_TOPIC]
    assert select_topics(messages, "plane") == [IMAGE_TOPIC, INFO_TOPIC]
    assert select_topics(messages, "none") == [IMAGE_TOPIC]
    del messages[IMAGE_TOPIC], messages[DEPTH_TOPIC]
    jpeg_depth = make_compressed_image(rgb, ".jpg", "16UC1; jpeg compressed mono8")
    messages[f"{DEPTH_TOPIC}/compressed"] = jpeg_depth
    assert select_topics(messages) == [jpeg_topic, png_depth_topic, INFO_TOPIC]


def test_raw_topics_are_preferred_and_zstd_topics_are_rejected(select_topics):
    messages = dict(CAMERA_MESSAGES)
    for topic in (IMAGE_TOPIC, DEPTH_TOPIC):
        messages[f"{topic}/zstd"] = CompressedImage(format="zstd")
        messages[f"{topic}/compressed"] = messages[f"{topic}/compressedDepth"] = CompressedImage()
    assert select_topics(messages) == [IMAGE_TOPIC, DEPTH_TOPIC, INFO_TOPIC]
    with pytest.raises(BagError, match=r"raw or /compressed.*/zstd"):
        select_topics({topic: messages[topic] for topic in messages if topic.endswith("/zstd")})


def test_point_cloud_as_depth_topic_raises_with_its_type(select_topics):
    with pytest.raises(BagError, match="/points is sensor_msgs/msg/PointCloud2, and must be"):
        select_topics({IMAGE_TOPIC: make_color_image(), "/points": PointCloud2()}, depth="/points")


def test_two_cameras_are_ambiguous_until_image_topic_is_given(select_topics):
    messages = {}
    for side in ("left", "right"):
        messages[f"/{side}/image"] = make_color_image(1, side)
        messages[f"/{side}/depth"] = make_depth_image(1, side)
        messages[f"/{side}/camera_info"] = make_camera_info(1, side)
    with pytest.raises(BagError, match="--image-topic: /left/image, /right/image"):
        select_topics(messages)
    assert select_topics(messages, image="right/image") == [*messages][3:]
    with pytest.raises(BagError, match=r"/typo.*/left/camera_info, /right/camera_info"):
        select_topics(messages, image="/left/image", camera_info="/typo")


def test_bag_without_images_raises_with_its_topics(select_topics):
    with pytest.raises(BagError, match=r"no colour images.*/chatter"):
        select_topics({"/chatter": String()})
