# How a door or a drawer moves when the requested action is performed at the affordance's pose.

# One view does not show the joint's type or the hinge's side. Only `direction` is valid.
uint8 UNKNOWN=0
uint8 PRISMATIC=1
uint8 REVOLUTE=2

# The frame and the stamp of the affordance's pose.
std_msgs/Header header

uint8 type
# A unit vector. The action is a translation along it, or a right-handed rotation about it.
# NaN with UNKNOWN.
geometry_msgs/Vector3 axis
# A point on the axis, in metres: the hinge's point nearest the pose, or a drawer's pose itself.
# NaN with UNKNOWN.
geometry_msgs/Point origin_m
# The unit direction in which the pose first moves.
geometry_msgs/Vector3 direction
# Why the type is UNKNOWN. Empty otherwise.
string why_unknown
