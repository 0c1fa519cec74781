"""Run the node against `ros2 bag play`, on the bag's clock.

It accepts every argument of tokag.launch.py as well.
"""

from pathlib import Path

from launch import LaunchContext, LaunchDescription
from launch.actions import (
    DeclareLaunchArgument,
    ExecuteProcess,
    IncludeLaunchDescription,
    OpaqueFunction,
    Shutdown,
)
from launch.conditions import IfCondition
from launch.events.process import ProcessExited
from launch.launch_description_sources import PythonLaunchDescriptionSource
from launch.substitutions import LaunchConfiguration


def generate_launch_description() -> LaunchDescription:
    return LaunchDescription(
        [
            DeclareLaunchArgument("bag", description="The bag's directory or file."),
            DeclareLaunchArgument("rate", default_value="1.0", description="The playback speed."),
            DeclareLaunchArgument(
                "loop",
                default_value="true",
                description="Whether to loop. A short bag ends before the models load.",
            ),
            OpaqueFunction(function=create_player),
            IncludeLaunchDescription(
                PythonLaunchDescriptionSource(str(Path(__file__).with_name("tokag.launch.py"))),
                launch_arguments={"use_sim_time": "true"}.items(),
            ),
        ]
    )


def create_player(context: LaunchContext) -> list[ExecuteProcess]:
    bag = Path(context.launch_configurations["bag"]).expanduser().resolve(strict=True)
    command = ["ros2", "bag", "play", str(bag), "--clock", "--rate", LaunchConfiguration("rate")]
    if IfCondition(LaunchConfiguration("loop")).evaluate(context):
        command.append("--loop")
    return [ExecuteProcess(cmd=command, output="screen", on_exit=shutdown_on_failure)]


def shutdown_on_failure(event: ProcessExited, context: LaunchContext) -> list[Shutdown]:
    """Shut down if playback fails. After a normal end, the node keeps serving the last frame."""
    return [Shutdown(reason="the bag could not be played")] if event.returncode else []
