"""Runs the node in a subprocess, with a fake camera and a client that reach it over DDS."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import psutil
import rclpy
from camera_messages import (
    make_camera_info,
    make_color_image,
    make_depth_image,
    make_header,
    make_image,
    make_rgb,
)
from diagnostic_msgs.msg import DiagnosticArray
from lifecycle_msgs.msg import Transition
from lifecycle_msgs.srv import ChangeState, GetState
from rcl_interfaces.srv import GetParameters, SetParametersAtomically
from rclpy.action import ActionClient
from rclpy.executors import SingleThreadedExecutor
from rclpy.parameter import Parameter, parameter_value_to_python
from rclpy.qos import QoSProfile
from tokag_ros.action import TrackAffordance
from tokag_ros.srv import GroundAffordance

from tokag_ros.grounding import Status

TIMEOUT_S = float(os.environ.get("TOKAG_TEST_TIMEOUT", 120))  # Only a failing test reaches it.
NODE_COMMAND = [sys.executable, "-m", "tokag_ros.cli.node"]

# With these parameters, the tiny random checkpoints respond quickly and always detect a part.
TINY_PARAMETERS = {
    "preset": "paper",
    "device": "cpu",
    "dtype": "float32",
    "max_new_tokens": 3,
    "min_image_size": 256,
    "max_image_size": 256,
}

# Restrict discovery to localhost and to a domain for this process. Subprocesses inherit both.
os.environ["ROS_DOMAIN_ID"] = os.environ.setdefault("TOKAG_TEST_DOMAIN", str(1 + os.getpid() % 100))
if os.environ.get("ROS_DISTRO") == "humble":
    os.environ["ROS_LOCALHOST_ONLY"] = "1"
os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"


def wait_until(condition: Callable, timeout_s: float = TIMEOUT_S):
    """Poll `condition()` and return its first truthy value. Fails after `timeout_s`."""
    deadline_s = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline_s, f"The condition is false after {timeout_s=:g}."
        time.sleep(0.02)
    return value


def wait_for_result(future):
    """Return the result of the rclpy `future`. Fails after `TIMEOUT_S`."""
    done_event = threading.Event()
    future.add_done_callback(lambda _: done_event.set())
    assert done_event.wait(TIMEOUT_S), f"The future is not done after {TIMEOUT_S:g} s."
    return future.result()


def get_stamp_s(message) -> float:
    return message.header.stamp.sec + message.header.stamp.nanosec / 1e9


def filter_by_stamp(messages: list, stamp) -> list:
    """Return the `messages` with `stamp`. A MarkerArray has the stamp of its first marker."""
    return [
        message
        for message in messages
        if getattr(message, "markers", [message])[0].header.stamp == stamp
    ]


def build_ros_args(namespace: str, **parameters) -> list[str]:
    arguments = ["--ros-args", "-r", f"__ns:={namespace}"]
    for name, value in parameters.items():
        arguments += ["-p", f"{name}:={value}"]
    return arguments


@contextlib.contextmanager
def run_process(command: list[str], log_path: Path) -> Iterator[subprocess.Popen]:
    """Run `command`, which may begin with NAME=VALUE pairs, and stop its process tree on exit.

    Output goes to `log_path`, because reading a pipe that a hung process holds would block.
    """
    with log_path.open("w") as log_file:
        # A shell's background job ignores SIGINT, and its subprocesses would inherit that.
        command = ["env", "--default-signal=INT", *command]
        process = subprocess.Popen(command, stdout=log_file, stderr=log_file)
    try:
        yield process
    finally:
        descendants = psutil.Process(process.pid).children(True) if process.poll() is None else []
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(15)
        for remaining_process in [process, *descendants]:
            with contextlib.suppress(psutil.NoSuchProcess):
                remaining_process.kill()
        process.wait()
        if sys.exc_info()[0]:
            print(log_path.read_text()[-4000:], file=sys.stderr)


class SpinningNode(contextlib.AbstractContextManager):
    """A ROS node with its own DDS participant and executor thread."""

    def __init__(self, namespace: str, name: str) -> None:
        self._context = rclpy.Context()
        rclpy.init(args=[], context=self._context)
        self.node = rclpy.create_node(
            name, namespace=namespace, context=self._context, start_parameter_services=False
        )
        self._executor = SingleThreadedExecutor(context=self._context)
        self._executor.add_node(self.node)
        self._is_spinning = True
        self._thread = threading.Thread(target=self._spin, daemon=True)
        self._thread.start()

    def _spin(self) -> None:
        while self._is_spinning:
            self._executor.spin_once(0.1)

    def run_on_executor(self, function: Callable, *args):
        """Return `function(*args)`, called on the executor thread.

        Destroy entities this way, so that they are not in the executor's wait set at that time.
        """
        return wait_for_result(self._executor.create_task(function, *args))

    def __exit__(self, *_) -> None:
        self._is_spinning = False
        self._thread.join()
        self._executor.shutdown()
        self.node.destroy_node()
        rclpy.shutdown(context=self._context)


def build_plane_messages(stamp_s: float, frame_id: str = "camera") -> dict:
    """Return one RGB-D frame of a fronto-parallel plane at z = 0.74 m, as messages by topic."""
    return {
        "camera_info": make_camera_info(stamp_s, frame_id),
        "depth": make_depth_image(stamp_s, frame_id),
        "image": make_color_image(stamp_s, frame_id),
    }


def make_frame_builder(width: int, height: int) -> Callable[[float], dict]:
    """Return a function like `build_plane_messages` for frames of `width` x `height` pixels.

    It reuses its messages, and changes a corner of each image so that the node's caches miss.
    """
    info = make_camera_info()
    info.width, info.height = width, height
    info.k = np.array([width, 0, width / 2, 0, width, height / 2, 0, 0, 1], float)
    messages = {
        "camera_info": info,
        "depth": make_depth_image(size=(width, height)),
        "image": make_image(make_rgb(width, height), "rgb8"),
    }
    pixels = np.frombuffer(messages["image"].data, np.uint8).reshape(height, width, 3)
    generator = np.random.default_rng(0)

    def build_frame(stamp_s: float) -> dict:
        pixels[:16, :16] = generator.integers(256, size=3)
        for message in messages.values():
            message.header = make_header(stamp_s)
        return messages

    return build_frame


class FakeCamera(SpinningNode):
    """Publishes `build_frame(clock())`, a dict of messages by topic, at `rate_hz`.

    `build_frame`, `clock` and `is_running` may be reassigned while it publishes.
    """

    def __init__(
        self,
        namespace: str,
        build_frame: Callable[[float], dict] = build_plane_messages,
        *,
        qos: QoSProfile | int = 5,
        rate_hz: float = 15.0,
        clock: Callable[[], float] = time.time,
        name: str = "camera",
    ) -> None:
        super().__init__(namespace, name)
        self.build_frame, self.clock, self.is_running = build_frame, clock, True
        self.last_stamp_s = 0.0
        self._publishers = {
            topic: self.node.create_publisher(type(message), topic, qos)
            for topic, message in build_frame(clock()).items()
        }
        self.node.create_timer(1 / rate_hz, lambda: self.is_running and self.publish_frame())

    def publish_frame(self) -> None:
        stamp_s = self.clock()
        for topic, message in self.build_frame(stamp_s).items():
            self._publishers[topic].publish(message)
        self.last_stamp_s = stamp_s

    def stop_stream(self) -> None:
        """Stop publishing. No frame is partly published when this returns."""
        self.run_on_executor(setattr, self, "is_running", False)


@contextlib.contextmanager
def run_code_then_kill(code: str, directory: Path) -> Iterator[None]:
    """Run `code`, with this module's names in scope, in a process that gets SIGKILL on exit.

    Its DDS lease duration, for which its endpoints stay in the graph, is 4 s in place of 20 s.
    """
    profile_path = directory / "short_lease.xml"
    profile_path.write_text(
        '<profiles><participant profile_name="peer" is_default_profile="true"><rtps><builtin>'
        "<discovery_config><leaseDuration><sec>4</sec></leaseDuration><leaseAnnouncement>"
        "<sec>0</sec><nanosec>300000000</nanosec></leaseAnnouncement></discovery_config>"
        "</builtin></rtps></participant></profiles>"
    )
    program = f"import sys; sys.path.append({str(Path(__file__).parent)!r})\n"
    program += f"from node_harness import *\n{code}\nthreading.Event().wait()"
    command = [f"FASTRTPS_DEFAULT_PROFILES_FILE={profile_path}", sys.executable, "-c", program]
    with run_process(command, directory / "killed_process.log") as process:
        yield
        process.kill()
        process.wait()


class NodeClient(SpinningNode):
    """A client of the services, action, parameters and topics of the node in `namespace`."""

    def __init__(self, namespace: str) -> None:
        super().__init__(namespace, "client")
        self.namespace = namespace
        self._service_clients = {}
        self._action_client = ActionClient(self.node, TrackAffordance, "tokag/track_affordance")

    def call_service_async(self, service_type, name: str, **fields):
        if name not in self._service_clients:
            self._service_clients[name] = self.node.create_client(
                service_type, f"tokag/{name}", qos_profile=QoSProfile(depth=64)
            )
        client = self._service_clients[name]
        assert client.wait_for_service(TIMEOUT_S), f"The service {name} is not available."
        return client.call_async(service_type.Request(**fields))

    def call_service(self, service_type, name: str, **fields):
        return wait_for_result(self.call_service_async(service_type, name, **fields))

    def ground_async(self, action: str = "hold", object: str = "cup", **fields):
        return self.call_service_async(
            GroundAffordance, "ground_affordance", action=action, object=object, **fields
        )

    def ground(self, *args, **fields):
        """Call `~/ground_affordance` and return its response."""
        return wait_for_result(self.ground_async(*args, **fields))

    def wait_for_status(self, status: Status = Status.OK, timeout_s: float = TIMEOUT_S, **fields):
        """Repeat `ground(**fields)` and return the first response with `status`."""
        deadline_s = time.monotonic() + timeout_s
        while (response := self.ground(**fields)).affordance.status != status:
            has_load_error = "could not be loaded" in response.message
            assert time.monotonic() < deadline_s and not has_load_error, response.message or "OK"
            time.sleep(0.05)
        return response

    def wait_for_message_text(self, text: str):
        """Repeat `ground()` and return the first response whose message contains `text`."""
        return wait_until(lambda: text in (response := self.ground()).message and response)

    def send_goal(self, action: str = "hold", object: str = "cup", on_feedback=None, **fields):
        """Send a `~/track_affordance` goal. Returns its handle and a list of its feedback.

        The list grows as feedback arrives, unless the callback `on_feedback` is given.
        """
        assert self._action_client.wait_for_server(TIMEOUT_S)
        feedback = []
        on_feedback = on_feedback or feedback.append
        goal = TrackAffordance.Goal(action=action, object=object, **fields)
        # Humble's client drops a response that the executor takes before send_goal_async returns.
        future = self.run_on_executor(
            self._action_client.send_goal_async, goal, lambda message: on_feedback(message.feedback)
        )
        return wait_for_result(future), feedback

    @contextlib.contextmanager
    def remove_action_client(self) -> Iterator[None]:
        """Destroy the action client, and create another on exit."""
        self.run_on_executor(self._action_client.destroy)
        self._action_client = None
        gc.collect()  # Its subscriptions stay in the graph until it is collected.
        try:
            yield
        finally:
            self._action_client = ActionClient(self.node, TrackAffordance, "tokag/track_affordance")

    def wait_for_goal(self, goal_handle):
        """Return the goal's GetResult response, which has `status` and `result`."""
        return wait_for_result(self.run_on_executor(goal_handle.get_result_async))

    def cancel_goal(self, goal_handle):
        """Cancel the goal and return its GetResult response."""
        wait_for_result(self.run_on_executor(goal_handle.cancel_goal_async))
        return self.wait_for_goal(goal_handle)

    def set_parameters(self, **values):
        """Set the node's parameters atomically and return the SetParametersResult."""
        parameters = [
            Parameter(name, value=value).to_parameter_msg() for name, value in values.items()
        ]
        return self.call_service(
            SetParametersAtomically, "set_parameters_atomically", parameters=parameters
        ).result

    def get_parameters(self, *names: str) -> list:
        values = self.call_service(GetParameters, "get_parameters", names=names).values
        return [parameter_value_to_python(value) for value in values]

    def request_transitions(self, *transition_names: str) -> bool:
        """Request lifecycle transitions in order, and return False at the first that fails."""
        transitions = [
            Transition(id=getattr(Transition, f"TRANSITION_{name.upper()}"))
            for name in transition_names
        ]
        return all(
            self.call_service(ChangeState, "change_state", transition=transition).success
            for transition in transitions
        )

    def get_state(self) -> str:
        return self.call_service(GetState, "get_state").current_state.label

    @contextlib.contextmanager
    def record_topic(self, message_type, topic: str) -> Iterator[list]:
        """Subscribe to `topic` and yield a list to which its messages are appended."""
        messages = []
        subscription = self.node.create_subscription(message_type, topic, messages.append, 10)
        try:
            yield messages
        finally:
            self.run_on_executor(self.node.destroy_subscription, subscription)

    def wait_for_diagnostic(self, predicate: Callable):
        """Return the node's first DiagnosticStatus with `predicate(status, values)`, and `values`.

        `values` is a dict of the status's key-value pairs.
        """
        name_prefix = f"{self.namespace[1:]}/"
        with self.record_topic(DiagnosticArray, "/diagnostics") as reports:

            def find_status():
                for status in (status for report in list(reports) for status in report.status):
                    values = {pair.key: pair.value for pair in status.values}
                    if status.name.startswith(name_prefix) and predicate(status, values):
                        return status, values

            return wait_until(find_status)

    def __exit__(self, *_) -> None:
        self.run_on_executor(self._action_client.destroy)
        super().__exit__()


@contextlib.contextmanager
def start_tiny_node(
    namespace: str, directory: Path
) -> Iterator[tuple[subprocess.Popen, NodeClient]]:
    """Write tiny random checkpoints to `directory` and run the node on them, for benchmarks."""
    import checkpoints

    arguments = build_ros_args(
        namespace, **TINY_PARAMETERS, **checkpoints.write_tiny_models(directory)
    )
    with (
        run_process([*NODE_COMMAND, *arguments], directory / "log") as process,
        NodeClient(namespace) as client,
    ):
        yield process, client
