# The plane on which a Scene's objects stand.

# The centre of a rectangle that encloses the visible surface, in metres. +Z points up.
geometry_msgs/PoseStamped pose
# The rectangle's size along the pose's axes, in metres. z is zero.
geometry_msgs/Vector3 extent
# a, b, c, d of ax + by + cz + d = 0 in the pose's frame, as in shape_msgs/Plane. The unit normal
# (a, b, c) points up.
float64[4] plane

# Only with include_images: mono8, 255 where the surface is visible, of the colour image's size.
sensor_msgs/Image mask
