"""Conversions between ROS messages and arrays, results and requests."""
