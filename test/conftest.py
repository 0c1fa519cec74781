import os
import zlib

import psutil
import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import, which torchvision triggers

# The files that take longest, by `pytest --durations=0`, in descending order.
SLOW_FILE_NAMES = (
    "test_real_weights.py",
    "test_paper_is_exact.py",
    "test_demo_command.py",
    "test_teaching.py",
    "test_node_real_weights.py",
    "test_benchmark.py",
    "test_graphs.py",
)


def pytest_collection_modifyitems(items):
    """Run the slow files first, so that parallel workers finish at about the same time.

    The others are ordered by a hash, so that the node's tests wait while other tests compute.
    """
    ranks = {name: rank for rank, name in enumerate(SLOW_FILE_NAMES)}
    items.sort(
        key=lambda item: (
            ranks.get(item.path.name, len(ranks)),
            zlib.crc32(item.path.name.encode()),
            item.path,
        )
    )


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    """Directories of a small random Qwen3-VL and CLIPSeg, as the settings `vlm` and `segmenter`."""
    import checkpoints

    return checkpoints.write_tiny_models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module", autouse=True)
def release_model_memory():
    """Free a module's models, so that the test workers and their nodes fit in memory together."""
    yield
    if psutil.Process().memory_info().rss > 2e9:
        from tokag_ros.models.loading import release_memory

        release_memory()
