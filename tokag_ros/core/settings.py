"""The declaration, parsing and validation of every setting.

The launch file imports this module outside the virtual environment, so at import time it needs
only the standard library and PyYAML.
"""

from __future__ import annotations

import dataclasses
import difflib
import functools
import math
import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import yaml

from tokag_ros.core.errors import MAX_PROMPT_LENGTH, MAX_QUESTIONS, MAX_ROBOT_LINKS, SettingError
from tokag_ros.strict_yaml import load_yaml

if TYPE_CHECKING:
    from tokag_ros.geometry.grasps import Gripper

PRESET_DIRECTORY = Path(__file__).parent / "presets"
PRESETS = ("default", "paper", "cpu")
_GRIPPER_BOUNDS_M = (0.001, 0.5)

_S = TypeVar("_S", bound="Settings")


@dataclass(frozen=True)
class Declaration:
    """One setting. Its type is its default's: bool, int, float, str, or a tuple of one of them."""

    default: Any
    description: str
    bounds: tuple[float, float] | None = None
    choices: tuple[str, ...] = ()
    is_dynamic: bool = True  # False: the models or subscriptions must be recreated
    is_model: bool = False  # its value is a hub id or a directory

    def check(self, name: str, value: Any) -> Any:
        """Return `value` converted to the declared type, or raise `SettingError`."""
        if not isinstance(self.default, tuple):
            return self._check_item(name, value, type(self.default))
        items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        return tuple(self._check_item(name, item, type(self.default[0])) for item in items)

    def parse(self, name: str, text: str) -> Any:
        """Parse and check the `text` of `--set NAME=text`. Strings are literal; others are YAML."""
        default_item = self.default[0] if isinstance(self.default, tuple) else self.default
        is_list = isinstance(self.default, tuple) and text.startswith("[")
        if isinstance(default_item, str) and not is_list:
            return self.check(name, text)
        try:
            value = float(text) if isinstance(self.default, float) else load_yaml(text)
        except (ValueError, yaml.YAMLError) as error:
            raise SettingError(f"cannot read {text!r} as a value for {name}") from error
        return self.check(name, value)

    def _check_item(self, name: str, value: Any, item_type: type) -> Any:
        if item_type is float and type(value) is int:
            value = float(value)
        if item_type is str and type(value) is int:
            value = str(value)  # as in `layers: 25`
        if not isinstance(value, item_type) or (item_type is int and isinstance(value, bool)):
            raise SettingError(f"{name} must be of type {item_type.__name__}, not {value!r}")
        if isinstance(value, float) and not math.isfinite(value):
            raise SettingError(f"{name} must be finite, not {value}")
        if self.choices and value not in self.choices:
            raise SettingError(f"{name} must be one of {', '.join(self.choices)}, not {value!r}")
        if self.bounds and isinstance(value, int | float):
            low, high = self.bounds
            if not low <= value <= high:
                raise SettingError(f"{name} must be from {low} to {high}, not {value}")
        return value


def declare_setting(default: Any, description: str, **options: Any) -> Any:
    """Declare a dataclass field as a setting. `options` are `Declaration`'s."""
    declaration = Declaration(default, description, **options)
    return dataclasses.field(default=default, metadata={"declaration": declaration})


def declare_model_setting(default: str, description: str) -> Any:
    return declare_setting(default, description, is_dynamic=False, is_model=True)


def get_declarations(settings_type: type) -> dict[str, Declaration]:
    """Return the settings of the dataclass `settings_type` by name, in declaration order."""
    fields = dataclasses.fields(settings_type)
    return {field.name: field.metadata["declaration"] for field in fields}


def get_declaration(settings_type: type, name: str) -> Declaration:
    """Return the declaration of `name`, or raise `SettingError` with the most similar name."""
    declarations = get_declarations(settings_type)
    if name not in declarations:
        nearest = difflib.get_close_matches(name, declarations, n=1, cutoff=0)[0]
        raise SettingError(f"unknown setting {name!r}; did you mean {nearest!r}?")
    return declarations[name]


def parse_assignments(settings_type: type, assignments: Iterable[str]) -> dict[str, Any]:
    """Parse `NAME=VALUE` strings into checked values by name."""
    values = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not equals:
            raise SettingError(f"expected NAME=VALUE, not {assignment!r}")
        name = name.removesuffix(":")  # ROS users type NAME:=VALUE
        values[name] = get_declaration(settings_type, name).parse(name, text)
    return values


def _check_template(name: str, text: str) -> None:
    if len(text) > MAX_PROMPT_LENGTH:
        raise SettingError(
            f"{name} is {len(text)} characters long; the limit is {MAX_PROMPT_LENGTH}"
        )
    for field in re.findall(r"\{\w+\}", text):
        if name == "system_prompt":
            raise SettingError(f"system_prompt cannot hold {field}; put it in questions")
        if field not in ("{action}", "{object}"):
            raise SettingError(f"{name} can hold {{action}} and {{object}}, but not {field}")


@dataclass(frozen=True)
class Settings:
    """The validated settings of a `Grounder`. The defaults are those of the `default` preset."""

    preset: str = declare_setting(
        "default",
        "The file in config/ that the other settings start from.",
        choices=PRESETS,
        is_dynamic=False,
    )

    # Models
    vlm: str = declare_model_setting(
        "Qwen/Qwen3-VL-2B-Instruct",
        "Hub id or directory of a Qwen3-VL, InternVL3 (`-hf`) or SmolVLM model.",
    )
    segmenter: str = declare_model_setting(
        "CIDAS/clipseg-rd64-refined",
        "Hub id or directory of the CLIPSeg, SAM 3, DETR or OWL-ViT model that detects the object.",
    )
    open_segmenter: str = declare_model_setting(
        "google/owlvit-base-patch32",
        "An open-vocabulary detector, for further candidates, their presence and named parts.",
    )
    features: str = declare_model_setting(
        "facebook/dinov2-small",
        "Hub id or directory of a DINOv2 model for dense image features; empty for none.",
    )
    outliner: str = declare_model_setting(
        "facebook/sam2.1-hiera-tiny",
        "Hub id or directory of a SAM 2.1 model for instance masks; empty for none.",
    )
    matcher: str = declare_model_setting(
        "google/siglip-base-patch16-224",
        "Hub id or directory of a SigLIP model that scores instances, attributes and "
        "parts against the text; empty for none.",
    )
    part_head: str = declare_setting(
        "builtin",
        "The trained part model: `builtin`, the path of a .safetensors file, or empty for none. "
        "`builtin` is skipped unless `features` and `matcher` are the default models.",
        is_dynamic=False,
    )
    device: str = declare_setting(
        "auto", "`auto` (CUDA if there is one), `cpu`, `cuda` or `cuda:N`.", is_dynamic=False
    )
    dtype: str = declare_setting(
        "auto",
        "The VLM's dtype. `auto` is bfloat16 where the hardware supports it, else float32.",
        choices=("auto", "float32", "bfloat16", "float16"),
        is_dynamic=False,
    )
    cpu_int8: bool = declare_setting(
        False,
        "On an x86 CPU in float32, multiply in the models' linear layers in int8. This is faster "
        "and takes less memory, and changes the outputs slightly.",
        is_dynamic=False,
    )
    cuda_graphs: bool = declare_setting(
        True,
        "On a GPU, replay the models' passes as CUDA graphs, which are captured at warm-up.",
        is_dynamic=False,
    )
    cuda_fast_path: bool = declare_setting(
        False,
        "With `cuda_graphs`, also run each model on its own CUDA stream, resize images on the GPU, "
        "and fuse the VLM's layers with Triton, which needs Ampere or newer and a C compiler.",
        is_dynamic=False,
    )

    # Detection
    object_threshold: float = declare_setting(
        0.3,
        "The minimum score from `segmenter` for a candidate instance.",
        bounds=(0.0, 1.0),
    )
    open_object_threshold: float = declare_setting(
        0.01, "The same for `open_segmenter`.", bounds=(0.0, 1.0)
    )
    min_presence: float = declare_setting(
        -6.0,
        "The minimum presence logit of an instance, from `matcher`, OWL-ViT and depth.",
        bounds=(-100.0, 100.0),
    )
    min_object_area: float = declare_setting(
        0.0005,
        "The minimum fraction of the image that an object covers. Uncalibrated for CLIPSeg.",
        bounds=(0.0, 1.0),
    )
    mask_threshold: float = declare_setting(
        0.15, "The minimum probability of a cell in the object mask.", bounds=(0.0, 1.0)
    )
    confirm_object: bool = declare_setting(
        True, "Reject an instance near `min_presence` if the VLM answers that it is not the object."
    )
    zoom: bool = declare_setting(True, "Show the VLM a crop of each instance, not the whole image.")
    max_instances: int = declare_setting(
        3,
        "The maximum number of instances that are cropped and processed. Each costs a pass of the "
        "VLM, unless an earlier instance's part matches it.",
        bounds=(1, 16),
    )

    examples: str = declare_setting(
        "", "The directory of taught examples, which teaching creates; empty for none."
    )

    # The VLM
    min_image_size: int = declare_setting(
        512,
        "The minimum side, in pixels, to which a crop is resized for the VLM, up to "
        "`max_image_size`.",
        bounds=(256, 2048),
    )
    max_image_size: int = declare_setting(
        1000, "The side, in pixels, for an object that fills the image.", bounds=(256, 2048)
    )
    system_prompt: str = declare_setting(
        "You are a helpful language and vision assistant.", "The system prompt; empty for none."
    )
    questions: tuple[str, ...] = declare_setting(
        (
            "When people perform {action} with {object}, which part of the {object} is used for "
            "'{action}'? answer in one sentence.",
        ),
        "The question. With several, their maps are averaged.",
    )
    name_candidates: int = declare_setting(
        0,
        "Above 0, the part is chosen among this many words by asking what each is for. At 0 the "
        "VLM answers freely, as in the paper.",
        bounds=(0, 32),
    )
    max_new_tokens: int = declare_setting(
        64, "The maximum number of tokens that the VLM generates.", bounds=(1, 256)
    )
    draft_from_history: bool = declare_setting(
        True,
        "Use earlier answers as draft tokens for speculative decoding. This is faster; in 16-bit "
        "dtypes, a near tie between two tokens can then round the other way.",
    )

    # The heatmap
    layers: str = declare_setting(
        "all", "The layers that are summed, from 0: `all`, `25`, `0,12-27`, `50-87%`."
    )
    heads: str = declare_setting("all", "The heads that are summed, in the same form.")
    token_selection: str = declare_setting(
        "top1",
        "Which answer tokens make the map. `first` decodes one token only.",
        choices=("top1", "first", "last", "mean", "top_k"),
    )
    top_k: int = declare_setting(5, "How many tokens `top_k` averages.", bounds=(1, 256))
    soft_mask: bool = declare_setting(
        True, "Weight the map by the segmenter's probability, not its mask."
    )
    part_query: bool = declare_setting(
        False, "Query the segmenter again, with the VLM's name for the part."
    )
    attention_weight: float = declare_setting(
        1.0,
        "A factor on the fitted exponents of the token's attention in the product of the maps.",
        bounds=(0.0, 4.0),
    )
    detector_weight: float = declare_setting(
        1.0, "The same for the segmenter's map of the part.", bounds=(0.0, 4.0)
    )
    matcher_weight: float = declare_setting(
        1.0, "The same for `matcher`'s map of the part.", bounds=(0.0, 4.0)
    )
    power: float = declare_setting(1.0, "The exponent applied to the map.", bounds=(0.1, 8.0))
    blur: float = declare_setting(
        0.01, "The blur's sigma, as a fraction of the crop's shorter side.", bounds=(0.0, 0.5)
    )
    min_confidence: float = declare_setting(
        0.7,
        "Below this confidence the status is `PART_NOT_FOUND`. It was fitted with SmolVLM.",
        bounds=(0.0, 1.0),
    )

    # The pose
    range_source: str = declare_setting(
        "depth", "The source of a position's range.", choices=("depth", "plane", "none")
    )
    depth_scale: float = declare_setting(
        1000.0,
        "The units of an integer depth image per metre. Floats are always metres.",
        bounds=(1.0, 1e6),
    )
    max_depth: float = declare_setting(
        10.0, "The maximum valid depth, in metres.", bounds=(0.01, 1000.0)
    )
    plane: tuple[float, ...] = declare_setting(
        (0.0, 0.0, 0.0, 0.0),
        "For `range_source` `plane`: a, b, c and d (metres) of ax + by + cz + d = 0.",
    )
    rectified: bool = declare_setting(False, "Use the calibration's P; if false, its K and D.")
    max_prediction_age: float = declare_setting(
        5.0,
        "Seconds after its last measurement for which a tracked part can be `PREDICTED`; 0 for "
        "never.",
        bounds=(0.0, 60.0),
    )

    # The robot
    workspace: tuple[float, ...] = declare_setting(
        (0.0,) * 6,
        "A box: the minimum x, y and z, then the maximum x, y and z, in metres. Nothing outside it "
        "is a target. All zero for none.",
    )
    workspace_frame: str = declare_setting(
        "", "The tf frame in which `workspace` is given. Empty: the camera's optical frame."
    )
    robot_links: tuple[str, ...] = declare_setting(
        ("",),
        "tf frames, each joined to the next by a capsule. Nothing inside a capsule is a target. "
        "An empty name ends a chain.",
    )
    robot_link_radius: tuple[float, ...] = declare_setting(
        (0.08,),
        "The capsules' radius in metres: one value, or one for each entry of `robot_links`, for "
        "the capsule that starts there.",
        bounds=(0.0, 2.0),
    )

    # The parallel gripper, in metres
    gripper_opening: float = declare_setting(
        0.085, "The maximum gap between the fingers, in metres.", bounds=_GRIPPER_BOUNDS_M
    )
    gripper_finger_length: float = declare_setting(
        0.04, "The distance from the palm to a fingertip.", bounds=_GRIPPER_BOUNDS_M
    )
    gripper_finger_width: float = declare_setting(
        0.02, "The width of a finger's pad.", bounds=_GRIPPER_BOUNDS_M
    )
    gripper_finger_thickness: float = declare_setting(
        0.01, "A finger's size in the closing direction.", bounds=_GRIPPER_BOUNDS_M
    )
    gripper_palm_length: float = declare_setting(
        0.06, "The palm's size along the approach.", bounds=_GRIPPER_BOUNDS_M
    )
    gripper_palm_width: float = declare_setting(
        0.05, "The palm's size across the pads.", bounds=_GRIPPER_BOUNDS_M
    )
    gripper_palm_span: float = declare_setting(
        0.11, "The palm's size in the closing direction.", bounds=_GRIPPER_BOUNDS_M
    )
    gripper_approach_distance: float = declare_setting(
        0.1,
        "The length of a grasp's straight approach, which must lie in observed free space.",
        bounds=_GRIPPER_BOUNDS_M,
    )

    def __post_init__(self) -> None:
        for name, declaration in get_declarations(type(self)).items():
            object.__setattr__(self, name, declaration.check(name, getattr(self, name)))
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            raise SettingError(f"device must be auto, cpu, cuda or cuda:N, not {self.device!r}")
        if not (self.vlm and self.segmenter):
            raise SettingError("vlm and segmenter must each be a hub id or a directory, not empty")
        if not 1 <= len(self.questions) <= MAX_QUESTIONS or not all(self.questions):
            raise SettingError(f"questions must be 1 to {MAX_QUESTIONS} texts, none of them empty")
        _check_template("system_prompt", self.system_prompt)
        for question in self.questions:
            _check_template("questions", question)
        for name in ("layers", "heads"):
            self.parse_index_ranges(name, 1)
        if len(self.plane) != 4:
            raise SettingError("plane must be four numbers: a, b, c, d of ax + by + cz + d = 0")
        if self.range_source == "plane" and not any(self.plane[:3]):
            raise SettingError("range_source plane needs the setting plane, with a normal not zero")
        self._check_robot()

    def _check_robot(self) -> None:
        low_m, high_m = self.workspace[:3], self.workspace[3:]
        if self.workspace and not (
            len(self.workspace) == 6
            and (not any(self.workspace) or all(map(operator.lt, low_m, high_m)))
        ):
            raise SettingError(
                "workspace must be [x_min, y_min, z_min, x_max, y_max, z_max], with each minimum "
                f"below its maximum, not {list(self.workspace)}"
            )
        link_count, radius_count = len(self.robot_links), len(self.robot_link_radius)
        if link_count > MAX_ROBOT_LINKS:
            raise SettingError(
                f"robot_links has {link_count} entries; the limit is {MAX_ROBOT_LINKS}"
            )
        if radius_count != 1 and radius_count != link_count:
            raise SettingError(
                f"robot_link_radius has {radius_count} values and robot_links {link_count} "
                "entries; give one value, or one for each entry"
            )

    @property
    def has_target_space(self) -> bool:
        """Whether `workspace` or `robot_links` restricts the targets."""
        return any(self.workspace) or any(self.robot_links)

    @property
    def robot_frames(self) -> list[str]:
        """The distinct frames whose poses `workspace` and `robot_links` need."""
        names = [self.workspace_frame if any(self.workspace) else "", *self.robot_links]
        return list(dict.fromkeys(filter(None, names)))

    @property
    def model_names(self) -> dict[str, str]:
        """The hub id or directory of every model in use, by setting name."""
        models = (
            name for name, declaration in get_declarations(Settings).items() if declaration.is_model
        )
        return {name: value for name in models if (value := getattr(self, name))}

    @property
    def gripper(self) -> Gripper:
        from tokag_ros.geometry.grasps import Gripper  # it loads NumPy and OpenCV

        names = [field.name.removesuffix("_m") for field in dataclasses.fields(Gripper)]
        return Gripper(*(getattr(self, f"gripper_{name}") for name in names))

    @functools.cached_property
    def model_settings(self) -> dict[str, Any]:
        """The values that decide which models are loaded, and how."""
        load_options = {
            name: getattr(self, name)
            for name, declaration in get_declarations(Settings).items()
            if not (declaration.is_dynamic or declaration.is_model or name == "preset")
        }
        return {"names": self.model_names, **load_options}

    def parse_index_ranges(self, name: str, count: int) -> list[range]:
        """Parse the setting `name` (`layers` or `heads`) for a model that has `count` of them."""
        text = getattr(self, name).replace(" ", "")
        if text == "all":
            return [range(count)]
        if percentages := re.fullmatch(r"(\d\d?)-(\d\d?|100)%", text):
            first, last = (int(percent) * count / 100 for percent in percentages.groups())
            if first < last:
                return [range(int(first), math.ceil(last))]
        if re.fullmatch(r"\d{1,4}(-\d{1,4})?(,\d{1,4}(-\d{1,4})?)*", text):
            ends = [item.split("-") for item in text.split(",")]
            ranges = [range(int(item[0]), int(item[-1]) + 1) for item in ends]
            if all(ranges):
                return ranges
        raise SettingError(
            f"{name} must be all, or numbers and ranges as in 0,12-27, not {text[:40]!r}"
        )

    @classmethod
    def from_preset(cls: type[_S], preset: str = "default", **overrides: Any) -> _S:
        """Return the settings of `preset`, with `overrides` applied."""
        get_declaration(cls, "preset").check("preset", preset)
        file = load_yaml((PRESET_DIRECTORY / f"{preset}.yaml").read_bytes())
        return cls().replace(**{**file["/**"]["ros__parameters"], **overrides})

    def replace(self: _S, **changes: Any) -> _S:
        """Return a validated copy with `changes` applied."""
        for name in changes:
            get_declaration(type(self), name)
        return dataclasses.replace(self, **changes)


@dataclass(frozen=True)
class FrameSettings(Settings):
    """Adds the settings for message synchronization and tf, for the node and for bag replay."""

    optical_frame: str = declare_setting(
        "",
        "The camera's optical tf frame (z forward), for images whose `frame_id` is another or "
        "empty. Empty: their `frame_id`.",
    )
    target_frame: str = declare_setting(
        "", "The tf frame of the poses. Empty: the camera's optical frame. A request overrides it."
    )
    plane_frame: str = declare_setting(
        "", "The tf frame in which `plane` is given. Empty: the camera's optical frame."
    )
    max_frame_age: float = declare_setting(
        1.0,
        "Seconds after which a frame is stale, including its transport latency; 0 for never.",
        bounds=(0.0, 86400.0),
    )
    pairing_tolerance: float = declare_setting(
        0.05,
        "The maximum difference, in seconds, between the stamps of a colour image and its depth.",
        bounds=(0.0, 10.0),
    )
    transform_timeout: float = declare_setting(
        0.5, "The timeout, in seconds, for tf to reach the image's stamp.", bounds=(0.0, 10.0)
    )


@dataclass(frozen=True)
class NodeSettings(FrameSettings):
    """Every parameter of the node."""

    reliability: str = declare_setting(
        "auto",
        "The QoS of the camera subscriptions. auto follows each topic's publishers.",
        choices=("auto", "reliable", "best_effort"),
    )
    queue_size: int = declare_setting(
        8,
        "The maximum number of service calls in flight, and of tracking goals. Others get BUSY.",
        bounds=(1, 64),
    )
    autostart: bool = declare_setting(
        True, "Configure at start-up, and activate once the models are ready.", is_dynamic=False
    )
