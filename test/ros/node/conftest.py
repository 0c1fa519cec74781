"""Fixtures that run instrumented_node.py on tiny random checkpoints and connect to it over DDS."""

import contextlib
import itertools
import os
import sys
from pathlib import Path

import pytest
from node_harness import (
    TINY_PARAMETERS,
    FakeCamera,
    NodeClient,
    build_ros_args,
    run_process,
    wait_until,
)

from tokag_ros.core.settings import NodeSettings
from tokag_ros.grounding import Status

_namespace_indices = itertools.count()


class InstrumentedClient(NodeClient):
    """A client that also controls instrumented_node.py through its `control_directory`."""

    def __init__(self, namespace, control_directory, process, initial_settings):
        super().__init__(namespace)
        self.control_directory, self.process = control_directory, process
        self._initial_settings = initial_settings
        self._changed_parameter_names = set()

    def set_parameters(self, **values):
        result = super().set_parameters(**values)
        if result.successful:
            self._changed_parameter_names.update(values)
        return result

    def count_events(self, name):
        return (self.control_directory / "events").read_text().split().count(name)

    def read_log(self):
        return (self.control_directory / "log").read_text()

    @contextlib.contextmanager
    def lock_inference(self):
        """Block requests whose object starts with "slow". Yields a function that waits for one."""
        initial_count = self.count_events("blocked")
        (self.control_directory / "block").touch()
        try:
            yield lambda: wait_until(lambda: self.count_events("blocked") > initial_count)
        finally:
            (self.control_directory / "block").unlink()

    def reset_node(self):
        """Make the node active, with its initial parameters and an empty frame buffer."""
        if self.get_state() == "active":
            assert self.request_transitions("deactivate")
        if self.get_state() == "inactive":
            assert self.request_transitions("cleanup")
        initial_values = {
            name: getattr(self._initial_settings, name, False)  # use_sim_time is not a setting.
            for name in self._changed_parameter_names
        }
        assert self.set_parameters(**initial_values).successful
        self._changed_parameter_names.clear()
        assert self.request_transitions("configure", "activate")
        wait_until(lambda: self.ground().affordance.status != Status.NOT_READY)


@pytest.fixture
def namespace():
    return f"/test_{os.getpid()}_{next(_namespace_indices)}"


@pytest.fixture(scope="session")
def tiny_parameters(tiny_models):
    return TINY_PARAMETERS | {name: str(directory) for name, directory in tiny_models.items()}


@pytest.fixture(scope="session")
def start_node(tmp_path_factory, tiny_parameters):
    """Return a context manager that runs a new node and yields its `InstrumentedClient`."""

    @contextlib.contextmanager
    def start(namespace, block_warm_up=False, remappings=(), **overrides):
        directory, parameters = tmp_path_factory.mktemp("node"), tiny_parameters | overrides
        (directory / "events").touch()
        if block_warm_up:
            (directory / "block").touch()
        script_path = Path(__file__).with_name("instrumented_node.py")
        command = [sys.executable, str(script_path), str(directory)]
        command += build_ros_args(namespace, **parameters)
        for remapping in remappings:
            command += ["-r", remapping]
        settings = NodeSettings.from_preset(**parameters)
        with (
            run_process(command, directory / "log") as process,
            InstrumentedClient(namespace, directory, process, settings) as client,
        ):
            yield client

    return start


@pytest.fixture(scope="package")
def shared_client(start_node):
    with start_node(f"/test_{os.getpid()}") as client:
        wait_until(lambda: client.get_state() == "active")
        yield client


@pytest.fixture
def cameraless_client(shared_client):
    """A client of the shared node, which is active and has no camera and no buffered frame."""
    shared_client.reset_node()
    log_offset = len(shared_client.read_log())
    yield shared_client
    print(shared_client.read_log()[log_offset:])
    assert shared_client.process.poll() is None


@pytest.fixture
def camera(cameraless_client):
    with FakeCamera(cameraless_client.namespace) as camera:
        yield camera


@pytest.fixture
def client(cameraless_client, camera):
    """A client of the shared node, which has returned OK for a frame from `camera`."""
    cameraless_client.wait_for_status(Status.OK)
    return cameraless_client
