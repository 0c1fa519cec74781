"""Device and dtype selection, with torch's view of the GPUs set by each test."""

import re
from types import SimpleNamespace

import pytest
import torch

from tokag_ros.grounding import Grounder, ModelError
from tokag_ros.models import loading
from tokag_ros.models.weights import count_parameters


@pytest.mark.parametrize(
    ("capability", "free_gb", "dtype"),
    [(8, 8, torch.bfloat16), (7, 8, torch.float16), (7, 16, torch.float32)],
)
def test_auto_dtype_fits_gpu_memory(monkeypatch, capability, free_gb, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (capability, 5))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_gb * 1e9,) * 2)
    monkeypatch.setattr(loading, "count_parameters", lambda _: 2.13e9)
    assert loading.choose_dtype("auto", torch.device("cuda"), "vlm") == dtype


def test_parameters_are_counted_without_loading_them(tiny_models):
    model = Grounder.from_preset("paper", **tiny_models).models.engine.model
    assert count_parameters(tiny_models["vlm"]) == model.num_parameters()


@pytest.mark.parametrize(
    ("file", "cause"), [("_DRIVER_FILE", "driver 550.163.01"), ("_JETSON_FILE", "Jetson")]
)
def test_auto_warns_of_gpu_that_torch_does_not_detect(
    tiny_models, tmp_path, monkeypatch, file, cause
):
    (tmp_path / "version").write_text("NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.163.01")
    monkeypatch.setattr(loading, file, tmp_path / "version")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert cause in Grounder.from_preset("paper", **tiny_models).warning
    assert not Grounder.from_preset("paper", device="cpu", **tiny_models).warning


def test_load_error_includes_exhausted_memory(tiny_models, monkeypatch):
    def raise_out_of_memory(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(torch.nn.Module, "to", raise_out_of_memory)
    with pytest.raises(ModelError, match="Memory ran out") as caught:
        Grounder.from_preset("paper", **tiny_models)
    assert "tokag fetch" not in str(caught.value) and "preset" not in str(caught.value)


@pytest.fixture
def install_gpus(monkeypatch):
    """Return a function that makes torch see GPUs, each given as (major version, free GB)."""

    def install(*gpus):
        def allocate_ones(*shape, device="cpu", make_ones=torch.ones, **options):
            if torch.device(device or "cpu").type == "cuda":
                if gpus[torch.device(device).index or 0][0] < 7:
                    raise RuntimeError("CUDA error: no kernel image is available for execution")
                device = "cpu"
            return make_ones(*shape, device=device, **options)

        monkeypatch.setattr(torch, "ones", allocate_ones)
        for name, function in {
            "is_available": lambda: True,
            "device_count": lambda: len(gpus),
            "get_arch_list": lambda: ["sm_75", "sm_90"],
            "get_device_capability": lambda device: (gpus[device.index or 0][0], 1),
            "get_device_properties": lambda _: SimpleNamespace(is_integrated=False),
            "mem_get_info": lambda device: (gpus[device.index or 0][1] * 1e9, 24e9),
            "memory_reserved": lambda _: 0,
            "memory_allocated": lambda _: 0,
        }.items():
            monkeypatch.setattr(torch.cuda, name, function)

    return install


@pytest.mark.parametrize(
    ("gpu", "cause"), [((6, 11), r"cuda:0 \(sm_61\).*sm_75"), ((8, 0.3), "cuda:0 has 0.3 GB free")]
)
def test_auto_skips_unusable_gpu_and_reports_cause(install_gpus, tiny_models, gpu, cause):
    install_gpus(gpu)
    grounder = Grounder.from_preset("paper", **tiny_models)
    assert grounder.device == "cpu" and re.search(cause, grounder.warning)


def test_auto_selects_first_gpu_with_enough_memory(install_gpus, monkeypatch):
    install_gpus((8, 4), (8, 5), (8, 24))
    monkeypatch.setattr(loading, "count_parameters", lambda _: 2.13e9)
    device, warning = loading.choose_device("auto", {"vlm": "name"}, "auto")
    assert device == torch.device("cuda:1") and "cuda:0 has 4.0 GB free" in warning
    assert loading.choose_device("auto", {"vlm": "name"}, "float32")[0] == torch.device("cuda:2")


def test_named_gpu_without_kernels_is_an_error(install_gpus, tiny_models):
    install_gpus((6, 11))
    with pytest.raises(ModelError, match=r"device is cuda.*sm_61.*Set device to auto or cpu"):
        Grounder.from_preset("paper", device="cuda", **tiny_models)
