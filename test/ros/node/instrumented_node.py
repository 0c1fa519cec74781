"""The node with fault injection: instrumented_node.py CONTROL_DIRECTORY --ros-args ...

Files in CONTROL_DIRECTORY:
    block: While it exists, warm-up blocks, and so do requests whose object starts with "slow".
    warning: If it exists, its text becomes `Grounder.warning` at the next warm-up.
    events: The node appends a line for each "blocked", "cancelled", "grounded" or "overlay" event.

An object named in `FAULT_HOOKS` causes that fault in every forward pass. An object that ends with
"marked mug" skips the models, and gets the ground truth of `SWAP_SEQUENCE`'s first frame, and
"marked block" that of approach_scenes.py. The names "carton" and "tray" are detected with the true
masks of carton_scene.py. Teaching the action "serve" stores nothing, and names its arguments.
"""

import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch

sys.path.append(str(Path(__file__).parents[2]))
import approach_scenes
from carton_scene import install_scene_detector
from moving_scenes import SWAP_SEQUENCE, make_grounded_result

from tokag_ros.cli.node import main
from tokag_ros.grounding import Cancelled, Grounder
from tokag_ros.ros.conversions import outputs

CONTROL_DIRECTORY = Path(sys.argv.pop(1))
torch.set_num_threads(1)  # This leaves a core for the test process.


def record_event(name):
    with (CONTROL_DIRECTORY / "events").open("a") as events_file:
        print(name, file=events_file)


def wait_until_unblocked(is_cancelled):
    record_event("blocked")
    while (CONTROL_DIRECTORY / "block").exists():
        if is_cancelled():
            record_event("cancelled")
            raise Cancelled
        time.sleep(0.2)  # Like a forward pass, this continues after its goal has been cancelled.


def raise_out_of_memory(module, inputs, output):
    raise torch.OutOfMemoryError("CUDA out of memory")


def replace_output_with_nan(module, inputs, output):
    return output * torch.nan if isinstance(module, torch.nn.Linear) else None


def raise_runtime_error(module, inputs, output):
    raise RuntimeError("a bug")


def raise_key_error(module, inputs, output):
    raise KeyError("a typo")


FAULT_HOOKS = {
    "oom": raise_out_of_memory,
    "nan": replace_output_with_nan,
    "bug": raise_runtime_error,
    "typo": raise_key_error,
}


def ground(self, rgb, action, object, *, original=Grounder.ground, **options):
    if object.startswith("slow"):
        wait_until_unblocked(options["cancelled"])
    if object.endswith("marked mug"):
        record_event("grounded")
        return make_grounded_result(next(iter(SWAP_SEQUENCE)))
    if object == "marked block":
        return approach_scenes.make_grounded_result()
    hook = FAULT_HOOKS.get(object, lambda *_: None)
    with torch.nn.modules.module.register_module_forward_hook(hook):
        return original(self, rgb, action, object, **options)


def warm_up(self, original=Grounder.warm_up):
    wait_until_unblocked(lambda: False)
    if (CONTROL_DIRECTORY / "warning").exists():
        self.warning = (CONTROL_DIRECTORY / "warning").read_text()
    original(self)
    install_scene_detector(self.models.segmenter)


def teach(self, rgb, action, object, *, original=Grounder.teach, **options):
    if action == "serve":
        return SimpleNamespace(name=f"{action}|{object}|{options['point']}", overlay=rgb)
    return original(self, rgb, action, object, **options)


def draw_overlay(rgb, result, title, original=outputs.overlay):
    record_event("overlay")
    return original(rgb, result, title)


Grounder.ground, Grounder.warm_up, outputs.overlay = ground, warm_up, draw_overlay
Grounder.teach = teach
sys.exit(main())
