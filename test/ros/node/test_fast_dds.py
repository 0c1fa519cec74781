"""The node's default Fast DDS profile. benchmarks/killed_clients.py measures its effect."""

import os
import re
from unittest import mock

import psutil
import pytest
import rclpy

from tokag_ros.ros.node.lifecycle import select_fast_dds_profile

HD_RESPONSE_BYTES = 1280 * 720 * (4 + 4 + 1 + 1)  # the heatmap, depth and two masks


@pytest.mark.skipif(
    "fastrtps" not in rclpy.get_rmw_implementation_identifier(), reason="needs Fast DDS"
)
def test_shared_memory_segment_holds_several_responses_with_images(cameraless_client):
    segment_sizes = [
        mapping.size
        for mapping in psutil.Process(cameraless_client.process.pid).memory_maps()
        if re.fullmatch(r"/dev/shm/fast(rtps|dds)_[0-9a-f]{16}", mapping.path)
    ]
    assert max(segment_sizes) > 3 * HD_RESPONSE_BYTES


@pytest.mark.parametrize(
    "user_environment",
    [
        {"FASTRTPS_DEFAULT_PROFILES_FILE": "robot.xml"},
        {"FASTDDS_DEFAULT_PROFILES_FILE": "robot.xml"},
        {"FASTDDS_BUILTIN_TRANSPORTS": "UDPv4"},
    ],
)
def test_default_profile_is_not_selected_if_user_configured_fast_dds(user_environment):
    with mock.patch.dict(os.environ, user_environment, clear=True):
        select_fast_dds_profile()
        assert os.environ == user_environment
