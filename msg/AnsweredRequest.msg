# A request and its result, with the inputs that `tokag replay` needs to repeat and compare it.

string action
string object
# x, y, width and height in the colour image. Empty means the whole image.
int64[<=4] roi
string[] parts
# Empty means the target_frame setting, or else the camera's optical frame.
string target_frame
# The requested maximum number of grasps.
uint32 grasp_count

# The heatmap is the only image in it. Result bags from `tokag replay` omit that too.
Affordance affordance
Grasp[] grasps

# Provenance: this package's version, each model with its revision, and a JSON object
# of every setting.
string version
string[] models
string settings

# The tf transforms at the image's stamp. The child frame of each is the camera's optical frame.
geometry_msgs/TransformStamped[] transforms

# The camera's input messages, unmodified. Result bags omit them.
sensor_msgs/Image[<=1] image
sensor_msgs/CompressedImage[<=1] compressed_image
sensor_msgs/Image[<=1] depth
sensor_msgs/CompressedImage[<=1] compressed_depth
sensor_msgs/CameraInfo[<=1] camera_info
