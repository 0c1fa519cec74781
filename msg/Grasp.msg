# A grasp for a parallel-jaw gripper.

# The origin is midway between the fingertips. +Z is the approach direction, and Y the closing axis.
# It has the frame and the stamp of the affordance's pose.
geometry_msgs/PoseStamped pose
# The gripper's opening during the approach, in metres.
float32 width
# 0 to 1. It ranks grasps and is not a probability.
float32 score
