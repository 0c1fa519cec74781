"""Reads synchronized frames from complete, split, compressed and truncated bags."""

import contextlib
import shutil
import sqlite3
import tracemalloc

import pytest
import yaml
from bag_files import (
    DEPTH_TOPIC,
    find_storage_file,
    generate_camera_records,
    get_message_type,
    write_bag,
    write_split_bag,
)
from mcap.writer import IndexType, Writer
from rclpy.serialization import serialize_message
from rosbags import rosbag1
from rosbags.interfaces import (
    Qos,
    QosDurability,
    QosHistory,
    QosLiveliness,
    QosReliability,
    QosTime,
)

from tokag_ros.core.settings import FrameSettings
from tokag_ros.ros.bags.reader import Bag, BagError
from tokag_ros.ros.bags.replay import read_frames
from tokag_ros.ros.bags.topics import find_topics
from tokag_ros.ros.conversions.decoding import decode_depth

parametrize_storage = pytest.mark.parametrize("storage", ["mcap", "sqlite3"])
MCAP_LAYOUTS = {
    "no chunks": {"use_chunking": False},
    "no message index": {"index_types": IndexType.CHUNK},
    "no index": {"index_types": IndexType.NONE},
    "no counts": {"use_statistics": False},
    "no channels in the summary": {"repeat_channels": False, "repeat_schemas": False},
}


def generate_depths_mm(path):
    """Yield the depth that is paired with each image of the bag, or None."""
    with Bag(path) as bag:
        for frame in read_frames(bag, find_topics(bag, {}, "depth"), FrameSettings()):
            yield frame.depth and round(float(decode_depth(frame.depth)[0, 0]) * 1000)


def read_depths_mm(path):
    return list(generate_depths_mm(path))


def read_incomplete_bag(path):
    """Return the depths that precede the expected BagError, and its message."""
    depths_mm = []
    with pytest.raises(BagError) as error:
        depths_mm.extend(generate_depths_mm(path))
    return depths_mm, str(error.value)


def write_mcap(path, records, **layout):
    """Write `records` in the given order, with MCAP options that rosbags does not offer."""
    channel_ids = {}
    with path.open("wb") as file:
        writer = Writer(file, **layout)
        writer.start("ros2")
        for topic, log_time_s, message in records:
            if topic not in channel_ids:
                schema_id = writer.register_schema(get_message_type(message), "ros2msg", b"")
                channel_ids[topic] = writer.register_channel(topic, "cdr", schema_id)
            time_ns = round(log_time_s * 1e9)
            writer.add_message(channel_ids[topic], time_ns, serialize_message(message), time_ns)
        writer.finish()
    return path


@parametrize_storage
@pytest.mark.parametrize("depth_lag_s", [-0.2, 0.0, 0.005, 0.3])
def test_each_image_is_paired_with_its_depth_at_any_lag(tmp_path, storage, depth_lag_s):
    path = write_bag(tmp_path / "bag", generate_camera_records(40, depth_lag_s), storage)
    assert read_depths_mm(path) == read_depths_mm(find_storage_file(path)) == [*range(700, 740)]


def test_images_without_depth_are_yielded(tmp_path):
    records = [
        (topic, log_time_s, message)
        for topic, log_time_s, message in generate_camera_records(40)
        if topic != DEPTH_TOPIC or log_time_s < 100.1
    ]
    assert read_depths_mm(write_bag(tmp_path / "bag", records)) == [700, 701, 702] + [None] * 37


def test_backward_time_jump_drops_no_frame(tmp_path):
    records = [*generate_camera_records(20, 0.1), *generate_camera_records(20, 0.1, 101.0)]
    assert read_depths_mm(write_bag(tmp_path / "bag", records)) == [*range(700, 720)] * 2


@parametrize_storage
@pytest.mark.parametrize("has_metadata", [True, False])
def test_truncated_bag_yields_readable_frames_then_raises(tmp_path, storage, has_metadata):
    path = write_bag(tmp_path / "bag", generate_camera_records(150), storage)
    file = find_storage_file(path)
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 3 // 4])
    if not has_metadata:
        (path / "metadata.yaml").unlink()
    depths_mm, error_message = read_incomplete_bag(path)
    assert "truncated" in error_message
    assert 50 < len(depths_mm) < 150
    assert depths_mm[:-1] == [*range(700, 699 + len(depths_mm))]


@parametrize_storage
def test_split_bag_without_metadata_is_read_in_numeric_order(tmp_path, storage):
    (tmp_path / "split").mkdir()
    records = list(generate_camera_records(12))
    for index in range(12):
        split = write_bag(tmp_path / str(index), records[3 * index :][:3], storage)
        file = find_storage_file(split)
        shutil.copy(file, tmp_path / "split" / f"run2_{index}{file.suffix}")
    assert read_depths_mm(tmp_path / "split") == [*range(700, 712)]


@parametrize_storage
def test_topic_is_read_when_metadata_qos_differs_from_file(tmp_path, storage):
    zero = QosTime(0, 0)
    qos = Qos(
        QosHistory(1),
        5,
        QosReliability(1),
        QosDurability(2),
        zero,
        zero,
        QosLiveliness(1),
        zero,
        False,
    )
    path = write_bag(tmp_path / "bag", generate_camera_records(3), storage, qos_profiles=[qos])
    metadata = yaml.safe_load((path / "metadata.yaml").read_text())
    for entry in metadata["rosbag2_bagfile_information"]["topics_with_message_count"][1:]:
        entry["topic_metadata"]["offered_qos_profiles"] = ""
    (path / "metadata.yaml").write_text(yaml.safe_dump(metadata))
    assert read_depths_mm(path) == [700, 701, 702]


@parametrize_storage
@pytest.mark.parametrize("compression", ["file", "message"])
def test_compressed_bag_is_read_as_directory_and_as_file(tmp_path, storage, compression):
    path = write_bag(tmp_path / "bag", generate_camera_records(3), storage, compression)
    assert read_depths_mm(path) == read_depths_mm(find_storage_file(path)) == [700, 701, 702]


@parametrize_storage
@pytest.mark.parametrize("has_metadata", [True, False])
@pytest.mark.parametrize("missing_index", [0, 1])
def test_missing_split_file_is_skipped_and_reported(tmp_path, storage, has_metadata, missing_index):
    path = write_split_bag(tmp_path / "bag", ["none"] * 3, storage, has_metadata)
    file = next(path.glob(f"run_{missing_index}.*"))
    file.unlink()
    depths_mm, error_message = read_incomplete_bag(path)
    assert depths_mm == [700 + index for index in range(9) if index // 3 != missing_index]
    assert f"{file.name} is missing" in error_message


@parametrize_storage
@pytest.mark.parametrize("compression", ["none", "file"])
def test_corrupt_split_file_is_skipped_and_reported(tmp_path, storage, compression):
    path = write_split_bag(tmp_path / "bag", [compression] * 3, storage)
    file = next(path.glob("run_1.*"))
    file.write_bytes(file.read_bytes()[:40])
    depths_mm, error_message = read_incomplete_bag(path)
    assert depths_mm == [700, 701, 702, 706, 707, 708]
    assert f"{file.name} is truncated" in error_message


@parametrize_storage
def test_split_file_with_incomplete_compressed_copy_is_read_once(tmp_path, storage):
    path = write_split_bag(tmp_path / "bag", ["file", "none", "none"], storage, has_metadata=False)
    file = next(path.glob("run_1.*"))
    file.with_name(f"{file.name}.zstd").write_bytes(b"\x28\xb5")
    assert read_depths_mm(path) == [*range(700, 709)]


def test_sqlite_write_ahead_log_of_killed_recorder_is_read(tmp_path):
    path = write_bag(tmp_path / "bag", generate_camera_records(2), "sqlite3")
    with contextlib.closing(sqlite3.connect(find_storage_file(path))) as database:
        database.executescript(
            "PRAGMA journal_mode = WAL; INSERT INTO messages (topic_id, timestamp, data) "
            "SELECT topic_id, timestamp + 1000000000, data FROM messages"
        )
        snapshot_path = shutil.copytree(path, tmp_path / "snapshot")
    assert read_depths_mm(snapshot_path) == [700, 701] * 2


@pytest.mark.parametrize("layout", MCAP_LAYOUTS)
def test_mcap_written_by_topic_is_read_by_log_time(tmp_path, layout):
    records = sorted(generate_camera_records(40), key=lambda record: record[0])
    path = write_mcap(tmp_path / "x.mcap", records, **MCAP_LAYOUTS[layout])
    assert read_depths_mm(path) == [*range(700, 740)]


def test_ros1_bag_error_includes_converter(tmp_path):
    with rosbag1.Writer(tmp_path / "old.bag"):
        pass
    for path in (tmp_path / "old.bag", tmp_path):
        with pytest.raises(BagError, match=r"rosbags-convert --src .*old\.bag"):
            Bag(path)


@pytest.mark.parametrize("name", ["x.mcap", "x.db3", "x.bag", "."])
def test_text_file_or_empty_directory_raises_bag_error(tmp_path, name):
    if name != ".":
        (tmp_path / name).write_text("not a bag")
    with pytest.raises(BagError, match="not a readable ROS 2 bag"):
        Bag(tmp_path / name)


@pytest.mark.parametrize("storage", ["mcap", "sqlite3", "no chunks", "no index"])
def test_peak_memory_is_independent_of_bag_size(tmp_path, storage):
    peak_bytes = []
    for frame_count in (200, 1000):
        records = generate_camera_records(frame_count)
        if layout := MCAP_LAYOUTS.get(storage):
            path = write_mcap(tmp_path / f"{frame_count}.mcap", records, **layout)
        else:
            path = write_bag(tmp_path / str(frame_count), records, storage)
        tracemalloc.start()
        assert sum(1 for _ in generate_depths_mm(path)) == frame_count
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[1] - peak_bytes[0] < 1e6  # The bag grows by 12 MB.
