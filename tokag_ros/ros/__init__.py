"""The ROS interface: message conversions, camera input, the node, bag replay and the demo."""
