# The location of an object's affordance in one camera frame, or the cause of the failure.

# Zero is unused, so that a default-constructed message is not OK.
uint8 OK=1
uint8 INVALID_REQUEST=2
uint8 NOT_READY=3
uint8 BUSY=4
uint8 NO_IMAGE=5
uint8 STALE_IMAGE=6
uint8 BAD_INPUT=7
uint8 OBJECT_NOT_FOUND=8
uint8 PART_NOT_FOUND=9
uint8 NO_DEPTH=10
uint8 NO_TRANSFORM=11
uint8 INFERENCE_FAILED=12
uint8 LOST=13
# Only from tracking: the part is not measured in this frame. Poses are the last measured ones, and
# have the stamp of that measurement.
uint8 PREDICTED=14

# The colour image's header. Empty when no frame was used.
std_msgs/Header header

uint8 status
# The cause of a failure, and its remedy.
string message

# Copied from the request.
string action
string object

# The heatmap's peak, in pixels from the colour image's top left corner. -1 when there is none.
int32 pixel_x -1
int32 pixel_y -1

# The first region's pose. The position is NaN when there is none.
geometry_msgs/PoseStamped pose

# The VLM's answer, and the answer token whose attention map produced the heatmap.
string answer
string token
int32 token_index -1

# The segmenter's raw score for the object, and the first region's confidence. Both 0 to 1.
float32 object_score
float32 confidence

# The duration of each stage. Only a result from tracking has the stage "follow".
Timing[] timings

# The best region is first. pixel_x, pixel_y, pose and confidence repeat its values.
Region[] regions

# The remaining fields, and each region's mask and points, are set only with include_images.

# 32FC1, 0 to 1, of the colour image's size.
sensor_msgs/Image heatmap
# mono8, 255 on the object, of the colour image's size.
sensor_msgs/Image object_mask
# The depth that was paired with the colour image: 32FC1, metres, at its original resolution.
sensor_msgs/Image depth
sensor_msgs/CameraInfo camera_info
