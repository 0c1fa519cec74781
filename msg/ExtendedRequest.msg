# A request that AnsweredRequest has no fields for: a detection, a placement, or a grasp request with
# constraints. It has the result, and the inputs that `tokag replay` needs to repeat and compare it.

# A JSON object with the keys of an entry of `tokag replay --questions`.
string request

# A detection has `scene`, and any other request has `affordance`. The heatmap is the only image in
# them. Result bags from `tokag replay` omit that too.
Scene[<=1] scene
Affordance[<=1] affordance
InstanceGrasps[] instances
Opening[<=1] opening

# Provenance: this package's version, each model with its revision, and a JSON object
# of every setting.
string version
string[] models
string settings

# The tf transforms at the image's stamp. The child frame of each is the camera's optical frame.
geometry_msgs/TransformStamped[] transforms

# The frame's messages, unmodified. Result bags omit them.
sensor_msgs/Image[<=1] image
sensor_msgs/CompressedImage[<=1] compressed_image
sensor_msgs/Image[<=1] depth
sensor_msgs/CompressedImage[<=1] compressed_depth
sensor_msgs/CameraInfo[<=1] camera_info
