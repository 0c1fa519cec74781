# The objects in one camera frame and their supporting surface, or the cause of the failure.

# The colour image's header. Empty when no frame was used.
std_msgs/Header header

# One of the constants of Affordance.msg.
uint8 status
# The cause of a failure, and its remedy.
string message

# In descending order of score. With NO_DEPTH or NO_TRANSFORM, they have no poses or grasps.
DetectedObject[] objects
# Empty without depth, or if the depth shows no plane.
SupportSurface[<=1] surface

Timing[] timings

# Only with include_images: the frame's depth (32FC1, metres) and calibration.
sensor_msgs/Image depth
sensor_msgs/CameraInfo camera_info
