# One object of a Scene.

# The requested name. Empty if the request had no names.
string label
# 0 to 1.
float32 score
# The mask's bounding box in the colour image. It can be passed as the `roi` of a later request.
sensor_msgs/RegionOfInterest roi

# The centre of the object's 3D bounding box, in metres, at the image's stamp. +Z points up from the
# supporting surface, and +X along the longer side. The position is NaN without depth on the object.
geometry_msgs/PoseStamped pose
# The box's size along the pose's axes, in metres.
geometry_msgs/Vector3 extent

# Only with grasp_count: the grasps in descending order of score, or why none is feasible.
Grasp[] grasps
string why_no_grasp

# Only with include_images: mono8, 255 on the object, cropped to `roi`.
sensor_msgs/Image mask
