"""Start the tokag node on a camera's topics."""

from pathlib import Path
from typing import List  # noqa: UP035

from launch import LaunchContext, LaunchDescription
from launch.actions import DeclareLaunchArgument, OpaqueFunction
from launch_ros.actions import Node
from launch_ros.parameter_descriptions import ParameterValue

from tokag_ros.core.settings import Declaration, NodeSettings, get_declarations

# Each driver's default topics, with depth aligned to colour.
CAMERAS = {
    "realsense": {
        "image": "/camera/camera/color/image_raw",
        "depth": "/camera/camera/aligned_depth_to_color/image_raw",
        "camera_info": "/camera/camera/color/camera_info",
        "rectified": False,
    },
    "zed": {
        "image": "/zed/zed_node/rgb/color/rect/image",
        "depth": "/zed/zed_node/depth/depth_registered",
        "camera_info": "/zed/zed_node/rgb/color/rect/camera_info",
        "rectified": True,
    },
    # Driver 2 aligns depth to the rectified image, which its launch file makes with image_proc.
    "oak": {
        "image": "/oak/rgb/image_rect",
        "depth": "/oak/stereo/image_raw",
        "camera_info": "/oak/rgb/camera_info",
        "rectified": True,
    },
    # Driver 3 has no such topic: it undistorts image_raw on the device, and sets D to zero.
    "oak_v3": {
        "image": "/oak/rgb/image_raw",
        "depth": "/oak/stereo/image_raw",
        "camera_info": "/oak/rgb/camera_info",
        "rectified": False,
    },
    "orbbec": {
        "image": "/camera/color/image_raw",
        "depth": "/camera/depth/image_raw",
        "camera_info": "/camera/color/camera_info",
        "rectified": False,
    },
}
RESPAWN_DELAY_S = 2.0  # so that a node that fails at start-up does not occupy a core
TOPICS = ("image", "depth", "camera_info")
# Launch arguments that become the parameter of the same name, unless they are left empty.
PARAMETERS = {
    **get_declarations(NodeSettings),
    "use_sim_time": Declaration(False, "Whether to follow /clock."),
}


def generate_launch_description() -> LaunchDescription:
    descriptions = {
        **{name: declaration.description for name, declaration in PARAMETERS.items()},
        **{topic: f"The {topic} topic, which overrides the driver's default." for topic in TOPICS},
        "namespace": "The node's namespace.",
        "params_file": "A ROS parameter file. Launch arguments override it.",
    }
    return LaunchDescription(
        [
            DeclareLaunchArgument(
                "camera",
                default_value="",
                choices=["", *CAMERAS],
                description="The camera driver that sets the default topics and rectified.",
            ),
            DeclareLaunchArgument(
                "respawn",
                default_value="false",
                choices=["true", "false"],
                description="Whether to start the node again when its process exits.",
            ),
            *(
                DeclareLaunchArgument(name, default_value="", description=description)
                for name, description in descriptions.items()
            ),
            OpaqueFunction(function=create_nodes),
        ]
    )


def create_nodes(context: LaunchContext) -> list[Node]:
    launch_arguments = {
        name: value for name, value in context.launch_configurations.items() if value
    }
    camera = CAMERAS.get(launch_arguments.get("camera"), {})
    topics = {topic: launch_arguments.get(topic, camera.get(topic, topic)) for topic in TOPICS}
    overrides = {
        name: parse_parameter(name, launch_arguments[name])
        for name in PARAMETERS
        if name in launch_arguments
    }
    # Node() would only warn about a missing file, and start with the defaults.
    params_file = launch_arguments.get("params_file")
    parameters = [Path(params_file).expanduser().resolve(strict=True)] if params_file else []
    if overrides:
        parameters.append(overrides)
    # rcl applies parameters section by section, in the order the sections first appear. The
    # driver's default therefore goes in /**, which is first, and the overrides go last, under the
    # node's full name. launch_ros knows that name only if it is given a namespace.
    return [
        Node(
            package="tokag_ros",
            executable="tokag_node",
            name="tokag",
            namespace=launch_arguments.get("namespace", launch_arguments.get("ros_namespace", "/")),
            remappings=list(topics.items()),
            ros_arguments=["-p", f"rectified:={camera['rectified']}"] if camera else None,
            parameters=parameters,
            output="screen",
            respawn=launch_arguments["respawn"] == "true",
            respawn_delay=RESPAWN_DELAY_S,
        )
    ]


def parse_parameter(name: str, text: str) -> ParameterValue:
    """Return an explicitly typed value, because launch would otherwise infer a type from `text`."""
    declaration = PARAMETERS[name]
    value = declaration.parse(name, text)
    if isinstance(value, tuple):  # launch accepts typing.List, but not list
        return ParameterValue(list(value), value_type=List[type(declaration.default[0])])  # noqa: UP006
    return ParameterValue(value, value_type=type(value))
