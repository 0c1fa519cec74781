"""Long and mixed use of CUDA graphs, as in a node. A CPU runs a few requests on recordings."""

import concurrent.futures

import checkpoints
import cv2
import numpy as np
import pytest
import skimage.data
import torch
from recorded_graphs import RecordedGraph

from tokag_ros.grounding import Grounder

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
COFFEE = skimage.data.coffee()
PATHS = [
    pytest.param({"device": "cpu", "min_image_size": 256, "max_image_size": 384}, id="cpu"),
    pytest.param({"device": "cuda", "cuda_fast_path": False}, id="cuda_graphs", marks=needs_gpu),
    pytest.param({"device": "cuda", "cuda_fast_path": True}, id="cuda_fast_path", marks=needs_gpu),
]


@pytest.fixture(scope="module", params=PATHS)
def options(request, tiny_models, tmp_path_factory):
    refiners = checkpoints.write_auxiliary_models(tmp_path_factory.mktemp("refiners"))
    # Random models find nothing, so no threshold may end a request early.
    thresholds = {"min_presence": -100.0, "min_confidence": 0.0}
    return {**request.param, **tiny_models, **refiners, **thresholds, "max_new_tokens": 5}


def load_with_graphs(**options):
    grounder = Grounder.from_preset(**options)
    if grounder.device == "cpu":
        grounder.models.use_graphs(RecordedGraph)
    grounder.warm_up()
    return grounder


def generate_requests(count):
    """Yield arguments of `ground` with changing resolutions, words and parts."""
    random = np.random.default_rng(0)
    for index in range(count):
        size = [(640, 480), (1280, 720), (424, 240), (1920, 1080)][index % 4]
        rgb = cv2.resize(np.roll(COFFEE, random.integers(600), axis=1), size)
        name = "cup " + "".join(random.choice(list("cdfhklmp"), random.integers(3, 9)))
        parts = ["handle", "rim"][: index % 3]
        yield {"rgb": rgb, "action": ["hold", "open"][index % 2], "object": name, "parts": parts}


def test_results_do_not_depend_on_thread_teaching_or_tracking(options, tmp_path):
    options = {**options, "dtype": "float32", "examples": str(tmp_path)}
    fast, plain = load_with_graphs(**options), Grounder.from_preset(**options, cuda_graphs=False)
    mask = np.zeros(COFFEE.shape[:2], bool)
    mask[220:320, 180:270] = True
    follower = fast.follow(COFFEE, mask, (215, 278), object_mask=mask)
    with concurrent.futures.ThreadPoolExecutor(1) as model_thread:
        for index, request in enumerate(generate_requests(3 if fast.device == "cpu" else 12)):
            result = model_thread.submit(fast.ground, **request).result()
            expected = plain.ground(**request)
            assert (result.status, result.answer) == (expected.status, expected.answer)
            assert np.abs(result.heatmap - expected.heatmap).max() < 0.01
            teach_arguments = COFFEE, "serve", f"fixture {'abcdefghijkl'[index]}"
            model_thread.submit(
                fast.teach, *teach_arguments, mask=mask, roi=(150, 20, 300, 340)
            ).result()
            for frame_index in range(5):
                follower.step(np.roll(COFFEE, 5 * index + frame_index, axis=1))


def test_memory_is_flat_over_varied_requests(options):
    grounder = load_with_graphs(**options, max_instances=2)
    if grounder.device == "cpu":  # each graph holds memory, and none may be added
        capture_count = RecordedGraph.capture_count
        assert all(grounder.ground(**request).regions for request in generate_requests(4))
        assert RecordedGraph.capture_count == capture_count
        return
    reserved_bytes = []
    for request in generate_requests(300):
        assert grounder.ground(**request).regions
        reserved_bytes.append(torch.cuda.memory_reserved())
    assert reserved_bytes[-1] - reserved_bytes[99] <= 32e6


def test_repeated_question_makes_few_device_to_host_reads(options, monkeypatch):
    grounder, reads = Grounder.from_preset(**options, max_instances=1), []
    grounder.ground(COFFEE, "hold", "cup")
    download = torch.Tensor.cpu
    monkeypatch.setattr(
        torch.Tensor, "cpu", lambda tensor: reads.append(tensor) or download(tensor)
    )
    assert grounder.ground(COFFEE ^ 1, "hold", "cup").regions
    # A uint8 image that is resized on the host has never left it.
    # The random models give five candidates, and each costs two reads.
    assert 0 < sum(tensor.is_floating_point() for tensor in reads) <= 18


def test_first_request_after_warm_up_encodes_no_more_texts_than_a_later_one(options):
    grounder, pass_counts = Grounder.from_preset(**options, cuda_graphs=False), []
    grounder.warm_up()

    def count_pass(*_):
        pass_counts[-1] += 1

    grounder.models.matcher.model.text_model.register_forward_hook(count_pass)
    for name in ("teapot", "kettle"):
        pass_counts.append(0)
        grounder.ground(COFFEE, "hold", name, parts=["handle"])
    assert pass_counts[0] == pass_counts[1] > 0


@needs_gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_cuda_attention_in_16_bits_is_close_to_float32(tiny_models, dtype):
    fast, plain = (
        Grounder.from_preset("paper", device="cuda", **tiny_models, **settings)
        for settings in (
            {"dtype": dtype, "cuda_fast_path": True},
            {"dtype": "float32", "cuda_graphs": False},
        )
    )
    fast.warm_up()
    maps = (
        grounder.ground(COFFEE, "hold", "cup", parts=["handle"]).explanation.maps.ravel()
        for grounder in (fast, plain)
    )
    assert np.corrcoef(*maps)[0, 1] > 0.95
