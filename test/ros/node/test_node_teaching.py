"""Errors of `~/teach_affordance`. test_node_real_weights.py tests a successful request."""

import numpy as np
from builtin_interfaces.msg import Time
from camera_messages import HEIGHT, WIDTH, make_image
from tokag_ros.srv import TeachAffordance


def test_invalid_teach_request_fails_with_cause(client):
    mask = np.ones((HEIGHT, WIDTH), np.uint8)
    truncated_mask = make_image(mask, "mono8")
    truncated_mask.data = truncated_mask.data[:100]
    for fields, cause in [
        ({"pixel_x": 5, "pixel_y": 5}, "examples"),
        ({"pixel_x": 5, "pixel_y": 5, "stamp": Time(sec=7)}, "no image stamped 7.000000000"),
        ({"mask": make_image(mask.astype(np.float32), "32FC1")}, "must be mono8"),
        ({"mask": truncated_mask}, "the mask cannot be read"),
    ]:
        response = client.call_service(
            TeachAffordance, "teach_affordance", action="hold", object="cup", **fields
        )
        assert not (response.success or response.example) and cause in response.message
    assert client.ground().success
