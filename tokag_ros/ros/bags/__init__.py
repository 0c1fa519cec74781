"""Reads, replays and writes rosbag2 bags without a running ROS graph."""
