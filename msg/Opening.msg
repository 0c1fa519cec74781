# The opening of a container.

# The centre of the rim. It has the frame and the stamp of the affordance's pose.
geometry_msgs/PointStamped center
# The unit normal of the rim's plane, which points out of the container.
geometry_msgs/Vector3 normal
# The radius of the largest circle inside the rim.
float64 radius_m
# The rim's height above the supporting surface.
float64 rim_height_m
