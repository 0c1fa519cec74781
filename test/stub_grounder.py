"""A Grounder with fixed results on a table 0.5 m below the camera, for tests of the ROS layer."""

import dataclasses

import numpy as np
from bar_frame import HEIGHT, WIDTH, make_bar_messages

from tokag_ros.core.object_list import DetectedObject, ObjectList, SupportSurface
from tokag_ros.core.settings import FrameSettings
from tokag_ros.geometry import Pose
from tokag_ros.geometry.articulation import Articulation
from tokag_ros.geometry.grasps import Grasp
from tokag_ros.geometry.opening import Opening
from tokag_ros.geometry.oriented_box import OrientedBox
from tokag_ros.grounding import Region, Result, Status
from tokag_ros.ros.camera.frames import Stream
from tokag_ros.ros.camera.supplied_frame import SuppliedFrame
from tokag_ros.ros.processing import process_frame

SETTINGS = FrameSettings.from_preset("paper")
# The table is z = 0 of the frame "base". The rotation to "wall" differs from its inverse.
CAMERA_TO_BASE = np.array([[1, 0, 0, 1], [0, -1, 0, 0], [0, 0, -1, 0.5], [0, 0, 0, 1.0]])
CAMERA_TO_WALL = np.array([[0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1.0]])
UP_ROTATION = np.diag([1.0, -1, -1])
OPENING = Opening(np.array([0.1, 0, 0.44]), np.array([0, 0, -1.0]), 0.03, 0.06)


def make_mask(left, top, right, bottom):
    mask = np.zeros((HEIGHT, WIDTH), bool)
    mask[top:bottom, left:right] = True
    return mask


def make_grasp(x_m):
    return Grasp(np.array([x_m, 0, 0.46]), np.eye(3), 0.05, 0.9)


def make_object(label, x_m, box_xyxy):
    box = OrientedBox(np.array([x_m, 0, 0.47]), UP_ROTATION, np.array([0.08, 0.04, 0.06]), 0.042)
    return DetectedObject(label, 0.9, make_mask(*box_xyxy), box_xyxy, box, (make_grasp(x_m),))


def make_region(instance, x_m, **fields):
    position_m, extent_m = np.array([x_m, 0, 0.5]), np.array([0.1, 0.1, 0])
    points_m = position_m[None].astype(np.float32)
    pose = Pose(position_m, np.eye(3), extent_m, points_m, (80, 60), "depth", "surface")
    return Region(instance, "", (80, 60), 0.9, make_mask(70, 50, 90, 70), pose, **fields)


OBJECTS = ObjectList(
    Status.OK,
    objects=(
        make_object("mug", -0.1, (5, 40, 45, 70)),
        make_object("mug", 0.1, (115, 40, 155, 70)),
    ),
    surface=SupportSurface(
        np.array([0, 0, -1, 0.5]),
        make_mask(0, 0, WIDTH, HEIGHT),
        OrientedBox(np.array([0, 0, 0.5]), UP_ROTATION, np.array([0.3, 0.2, 0])),
    ),
    gripper=SETTINGS.gripper,
)
PLACEMENT = Result(Status.OK, regions=(make_region(0, 0.1),), opening=OPENING)
GRASPS = Result(
    Status.OK,
    regions=(
        make_region(0, -0.1, grasps=(make_grasp(-0.1),)),
        make_region(1, 0.0, why_no_grasp="too wide"),
        make_region(2, 0.1, grasps=(make_grasp(0.1),)),
    ),
    grasps=(make_grasp(-0.1),),
    gripper=SETTINGS.gripper,
)
HINGE = Articulation(
    "revolute", np.array([0, 0, -1.0]), np.array([0, 1.0, 0]), np.array([-0.4, 0, 0.5])
)
DOOR = dataclasses.replace(GRASPS, articulation=HINGE)


@dataclasses.dataclass
class StubGrounder:
    """Returns `result` from every method, and appends the keyword arguments to `calls`."""

    result: Result | ObjectList
    calls: list = dataclasses.field(default_factory=list)

    def ground(self, *_, **options):
        self.calls.append(options)
        return self.result

    detect_objects = find_placement = ground


def lookup_fixed_transform(target, source, stamp_ns):
    return {"base": CAMERA_TO_BASE, "wall": CAMERA_TO_WALL}[target]


def process_bar_frame(
    grounder, request, lookup=lookup_fixed_transform, omitted_stream=None, settings=SETTINGS
):
    """Return the reply to `request` on the frame of `make_bar_messages`."""
    messages = {Stream(name): message for name, message in make_bar_messages().items()}
    messages.pop(omitted_stream, None)
    frame = SuppliedFrame(messages).build_frame(settings)
    return process_frame(grounder, frame, request, settings, lookup)
