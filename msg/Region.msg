# One part of one instance of the object.

uint8 POSITION_NONE=0
uint8 POSITION_DEPTH=1
uint8 POSITION_PLANE=2

uint8 ORIENTATION_NONE=0
uint8 ORIENTATION_SURFACE=1
uint8 ORIENTATION_VIEWING_RAY=2

# The instance index. Regions with the same index are on the same object instance.
uint32 instance
# Empty unless the request named parts.
string part

# The heatmap's peak, in pixels from the colour image's top left corner.
int32 pixel_x
int32 pixel_y
# The estimated probability that the peak is on the correct part.
# With the paper preset it is an uncalibrated ranking score.
float32 confidence

# A point on the part's surface, in metres, at the image's stamp. Its frame is the target frame, or
# else the camera's optical frame. +Z points into the surface, and +X along the part's long axis
# toward the image's right. The position is NaN when position_source is POSITION_NONE.
geometry_msgs/PoseStamped pose
# The size of the visible part along the pose's axes, in metres.
geometry_msgs/Vector3 extent
uint8 position_source
# ORIENTATION_VIEWING_RAY: there were too few points to fit a surface, so +Z is the camera's ray.
uint8 orientation_source

# Only with include_images: mono8, 255 on the part, of the colour image's size.
sensor_msgs/Image mask
# Only with include_images: the part's points (float32 x, y, z), in the pose's frame.
sensor_msgs/PointCloud2 points
