"""The `tokag` command.

Slow modules, such as NumPy, torch and ROS, are imported inside functions, so that `--help` and
usage errors return immediately.
"""
