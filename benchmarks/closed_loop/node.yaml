# The node's settings for the benchmark's Panda. Everything else is the preset's.
/**:
  ros__parameters:
    preset: cpu
    use_sim_time: true
    target_frame: base
    workspace: [0.2, -0.45, -0.05, 1.3, 0.45, 0.7]
    workspace_frame: base
    robot_links: [panda_link0, panda_link1, panda_link3, panda_link4, panda_link5, panda_link7, panda_hand]
    gripper_opening: 0.08
    gripper_finger_length: 0.046
    gripper_finger_width: 0.021
    gripper_finger_thickness: 0.02
    gripper_palm_length: 0.07
    gripper_palm_width: 0.13  # encloses the camera
    gripper_palm_span: 0.21
    # This is wall-clock time, and the simulation may share its cores.
    transform_timeout: 10.0
