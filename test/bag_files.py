"""Writes test bags in the layouts that rosbag2 records, and reads them back."""

import shutil

import yaml
from camera_messages import make_camera_info, make_color_image, make_depth_image
from rclpy.serialization import serialize_message
from rosbags.highlevel import AnyReader
from rosbags.rosbag2 import CompressionFormat, CompressionMode, StoragePlugin, Writer

from tokag_ros.ros.bags.writers import build_typestore

TYPESTORE = build_typestore()
IMAGE_TOPIC = "/cam/color/image_raw"
DEPTH_TOPIC = "/cam/aligned/image_raw"
INFO_TOPIC = "/cam/color/camera_info"


def get_message_type(message):
    return f"{type(message).__module__.split('.')[0]}/msg/{type(message).__name__}"


def write_bag(path, records, storage="mcap", compression="none", qos_profiles=()):
    """Write `records`, which are (topic, log time in seconds, rclpy message), and return `path`."""
    connections = {}
    writer = Writer(path, version=8, storage_plugin=StoragePlugin[storage.upper()])
    writer.set_compression(CompressionMode[compression.upper()], CompressionFormat.ZSTD)
    with writer:
        for topic, log_time_s, message in sorted(records, key=lambda record: record[1]):
            if topic not in connections:
                connections[topic] = writer.add_connection(
                    topic,
                    get_message_type(message),
                    typestore=TYPESTORE,
                    offered_qos_profiles=qos_profiles,
                )
            writer.write(connections[topic], round(log_time_s * 1e9), serialize_message(message))
    return path


def read_bag_messages(path):
    """Return the bag's messages by topic, deserialized with only the definitions that it embeds."""
    messages = {}
    with AnyReader([path]) as reader:
        for connection, _, data in reader.messages():
            message = reader.deserialize(data, connection.msgtype)
            messages.setdefault(connection.topic, []).append(message)
    return messages


def find_storage_file(bag_directory):
    return next(path for path in bag_directory.iterdir() if path.suffix != ".yaml")


def write_split_bag(path, compressions, storage="mcap", has_metadata=True):
    """Write the files run_0, run_1, ... with three frames each, one for each of `compressions`."""
    records, file_names = list(generate_camera_records(3 * len(compressions))), []
    path.mkdir()
    for index, compression in enumerate(compressions):
        split = write_bag(path / f"run_{index}", records[9 * index :][:9], storage, compression)
        storage_file = find_storage_file(split)
        file_names.append(storage_file.rename(path / storage_file.name).name)
        metadata = yaml.safe_load((split / "metadata.yaml").read_text())
        shutil.rmtree(split)
    if has_metadata:
        metadata["rosbag2_bagfile_information"]["relative_file_paths"] = file_names
        (path / "metadata.yaml").write_text(yaml.safe_dump(metadata))
    return path


def generate_camera_records(frame_count, depth_lag_s=0.005, first_log_time_s=100.0):
    """Yield three records for each frame. Frame N has the stamp 1 + N / 30 s and 700 + N mm."""
    for index in range(frame_count):
        stamp_s, log_time_s = 1 + index / 30, first_log_time_s + index / 30
        yield IMAGE_TOPIC, log_time_s, make_color_image(stamp_s)
        yield INFO_TOPIC, log_time_s + 0.001, make_camera_info(stamp_s)
        yield DEPTH_TOPIC, log_time_s + depth_lag_s, make_depth_image(stamp_s, depth_mm=700 + index)


def make_frame_records(messages, log_time_s):
    """Return the records of `messages`, a dict with the keys image, depth and camera_info."""
    topics = {"image": IMAGE_TOPIC, "depth": DEPTH_TOPIC, "camera_info": INFO_TOPIC}
    return [(topics[name], log_time_s, message) for name, message in messages.items()]
