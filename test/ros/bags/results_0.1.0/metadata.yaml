rosbag2_bagfile_information:
  compression_format: ''
  compression_mode: ''
  custom_data: null
  duration:
    nanoseconds: 1000000000
  files:
  - duration:
      nanoseconds: 1000000000
    message_count: 5
    path: results_0.1.0.mcap
    starting_time:
      nanoseconds_since_epoch: 2000000000
  message_count: 5
  relative_file_paths:
  - results_0.1.0.mcap
  ros_distro: rosbags
  starting_time:
    nanoseconds_since_epoch: 2000000000
  storage_identifier: mcap
  topics_with_message_count:
  - message_count: 2
    topic_metadata:
      name: /tokag/affordance
      offered_qos_profiles: ''
      serialization_format: cdr
      type: tokag_ros/msg/Affordance
      type_description_hash: 
        RIHS01_1d661fcd2ad3407419fd488697582702cbe036c1686b8f37d480c1d20690add1
  - message_count: 2
    topic_metadata:
      name: /tokag/heatmap
      offered_qos_profiles: ''
      serialization_format: cdr
      type: sensor_msgs/msg/Image
      type_description_hash: 
        RIHS01_d31d41a9a4c4bc8eae9be757b0beed306564f7526c88ea6a4588fb9582527d47
  - message_count: 1
    topic_metadata:
      name: /tokag/peak
      offered_qos_profiles: ''
      serialization_format: cdr
      type: geometry_msgs/msg/PoseStamped
      type_description_hash: 
        RIHS01_10f3786d7d40fd2b54367835614bff85d4ad3b5dab62bf8bca0cc232d73b4cd8
  version: 8
