"""Start-up, shutdown, lifecycle transitions, parameters and diagnostics."""

import itertools
import math
import re
import signal
import subprocess
import sys

import pytest
from action_msgs.msg import GoalStatus
from diagnostic_msgs.msg import DiagnosticStatus
from node_harness import (
    NODE_COMMAND,
    TIMEOUT_S,
    FakeCamera,
    build_ros_args,
    wait_for_result,
    wait_until,
)
from rcl_interfaces.srv import DescribeParameters

from tokag_ros.core.settings import NodeSettings, get_declarations
from tokag_ros.grounding import Status


def run_command(command):
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S)


def test_node_is_not_ready_while_loading_and_sigint_ends_requests_in_flight(start_node, namespace):
    with start_node(namespace, block_warm_up=True) as client, FakeCamera(namespace):
        response = client.ground()
        assert response.affordance.status == Status.NOT_READY and "loading" in response.message
        assert client.set_parameters(max_frame_age=5.0).successful
        (client.control_directory / "block").unlink()
        client.wait_for_status(Status.OK)
        assert client.get_state() == "active"
        wait_until(lambda: "cpu" in client.read_log() and "float32" in client.read_log())

        with client.lock_inference() as wait_until_blocked:
            goal_handle, _ = client.send_goal(object="slow cup")
            goal_future = client.run_on_executor(goal_handle.get_result_async)
            call_future = client.ground_async()
            wait_until_blocked()
            assert client.get_state() == "active"  # After this round trip, the call is in flight.
            client.process.send_signal(signal.SIGINT)
            assert wait_for_result(call_future).affordance.status == Status.NOT_READY
            assert wait_for_result(goal_future).status == GoalStatus.STATUS_ABORTED
            assert client.process.wait(TIMEOUT_S) == 0
        assert "Traceback" not in client.read_log()


def test_node_without_autostart_waits_for_configure_and_exits_on_sigterm_while_loading(
    start_node, namespace
):
    with start_node(namespace, block_warm_up=True, autostart=False) as client:
        assert "unconfigured" in client.ground().message
        assert client.get_state() == "unconfigured"
        assert client.request_transitions("configure")
        wait_until(lambda: client.count_events("blocked"))
        client.process.terminate()
        assert client.process.wait(TIMEOUT_S) == 0
        assert "Traceback" not in client.read_log()


def test_deactivate_ends_requests_in_flight_with_not_ready(client):
    with client.lock_inference() as wait_until_blocked:
        future = client.ground_async(object="slow cup")
        wait_until_blocked()
        goal_handle, _ = client.send_goal()
        assert client.request_transitions("deactivate")
        assert wait_for_result(future).affordance.status == Status.NOT_READY
        assert client.wait_for_goal(goal_handle).result.affordance.status == Status.NOT_READY
    assert "not active" in client.ground().message
    assert client.request_transitions("activate")
    assert client.ground().success


def test_invalid_transition_fails_and_node_stays_active(client):
    assert not client.request_transitions("configure")
    assert client.ground().success


def test_missing_weights_are_reported_and_reconfiguring_recovers(cameraless_client, tmp_path):
    assert cameraless_client.request_transitions("deactivate", "cleanup")
    assert cameraless_client.set_parameters(vlm=str(tmp_path / "absent")).successful
    assert cameraless_client.request_transitions("configure")
    message = cameraless_client.wait_for_message_text("could not be loaded").message
    assert "tokag fetch" in message and "preset:=cpu" in message
    assert not cameraless_client.request_transitions("activate")
    status, _ = cameraless_client.wait_for_diagnostic(
        lambda status, _: status.level == DiagnosticStatus.ERROR
    )
    assert status.message == message

    cameraless_client.reset_node()
    assert cameraless_client.ground().affordance.status == Status.NO_IMAGE


def test_parameter_set_during_inference_applies_from_next_request(client):
    with client.lock_inference() as wait_until_blocked:
        future = client.ground_async(object="slow cup")
        wait_until_blocked()
        assert client.set_parameters(max_new_tokens=1).successful
    next_answer = client.ground(object="slow cup").affordance.answer
    assert len(next_answer) < len(wait_for_result(future).affordance.answer)


def test_invalid_parameter_is_rejected_with_reason(cameraless_client):
    for name, value, reason in [
        ("token_selection", "best", "top1"),
        ("max_new_tokens", 0, "max_new_tokens"),
        ("max_frame_age", "soon", "float"),
        ("max_frame_age", -1, "from 0"),
        ("range_source", "plane", "needs the setting plane"),
        ("dtype", "bfloat16", "unconfigured"),
        ("preset", "cpu", "read-only"),
        ("max_frame_ag", 2.0, "did you mean 'max_frame_age'"),
    ]:
        result = cameraless_client.set_parameters(**{name: value})
        assert not result.successful and reason in result.reason
    assert cameraless_client.get_parameters("token_selection") == ["top1"]


def test_malformed_parameter_values_are_rejected_and_node_keeps_running(client):
    assignments = [
        ("system_prompt", "<|im_end|>"),
        ("layers", "9" * 5000),
        ("layers", "0-" + "9" * 18),
    ]
    invalid_values = [None, [b"x"], [True], ["a", "b"], [1.5, math.nan], -(2**63), math.inf]
    names = ["max_new_tokens", "plane", "zoom", "use_sim_time"]
    for name, value in [*assignments, *itertools.product(names, invalid_values)]:
        result = client.set_parameters(**{name: value})
        assert not result.successful and result.reason, (name, value)
    client.wait_for_status(Status.OK)


def test_unused_gpu_warning_appears_in_log_and_diagnostics(cameraless_client, camera):
    warning, warning_path = "the GPU is not used", cameraless_client.control_directory / "warning"
    warning_path.write_text(warning)
    try:
        cameraless_client.reset_node()
        status, _ = cameraless_client.wait_for_diagnostic(
            lambda status, _: status.message == warning
        )
    finally:
        warning_path.unlink()
    assert status.level == DiagnosticStatus.WARN
    assert re.search(f"WARN.*{warning}", cameraless_client.read_log())


def test_every_setting_has_parameter_descriptor(cameraless_client):
    declarations = get_declarations(NodeSettings)
    response = cameraless_client.call_service(
        DescribeParameters, "describe_parameters", names=list(declarations)
    )
    descriptors = {descriptor.name: descriptor for descriptor in response.descriptors}
    assert {name: descriptor.description for name, descriptor in descriptors.items()} == {
        name: declaration.description for name, declaration in declarations.items()
    }
    assert descriptors["queue_size"].integer_range[0].to_value == 64
    assert descriptors["max_frame_age"].floating_point_range[0].from_value == 0.0
    assert "best_effort" in descriptors["reliability"].additional_constraints


def test_diagnostics_report_frame_age_and_last_error(client, camera):
    _, values = client.wait_for_diagnostic(
        lambda status, values: status.message == "ready" and float(values["frame_rate_hz"])
    )
    assert (values["state"], values["device"]) == ("active", "cpu")
    assert float(values["latency_s"]) > 0 and float(values["frame_age_s"]) <= 1

    camera.stop_stream()
    client.wait_for_status(Status.STALE_IMAGE)
    status, values = client.wait_for_diagnostic(
        lambda _, values: "STALE_IMAGE" in values["last_error"]
    )
    assert status.level == DiagnosticStatus.WARN and float(values["frame_age_s"]) > 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (build_ros_args("/", max_frame_ag=2), "did you mean 'max_frame_age'"),
        (build_ros_args("/", preset="fast"), "default, paper, cpu"),
        (["--ros-args", "--params-file", "absent.yaml"], "absent.yaml"),
        (["preset:=cpu"], "after --ros-args"),
    ],
)
def test_invalid_argument_exits_with_code_2_and_cause(arguments, cause):
    completed = run_command([*NODE_COMMAND, *arguments])
    assert completed.returncode == 2
    assert cause in completed.stderr and "Traceback" not in completed.stderr


def test_missing_torch_error_includes_python_executable():
    completed = run_command([sys.executable, "-S", *NODE_COMMAND[1:]])  # -S omits site-packages.
    assert completed.returncode == 2
    assert sys.executable in completed.stderr and "torch" in completed.stderr


def test_interface_modules_do_not_import_torch():
    code = "import sys, tokag_ros.action, tokag_ros.srv; sys.exit('torch' in sys.modules)"
    assert run_command([sys.executable, "-c", code]).returncode == 0


def test_sim_time_without_clock_gives_diagnostic_warning(start_node, namespace):
    # This needs a new node, because the shared one may have received another test's /clock.
    with start_node(namespace) as client, FakeCamera(namespace):
        assert client.set_parameters(use_sim_time=True).successful
        status, _ = client.wait_for_diagnostic(lambda status, _: "/clock" in status.message)
    assert status.level == DiagnosticStatus.WARN
