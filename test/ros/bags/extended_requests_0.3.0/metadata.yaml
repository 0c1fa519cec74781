rosbag2_bagfile_information:
  compression_format: ''
  compression_mode: ''
  custom_data: null
  duration:
    nanoseconds: 2000000000
  files:
  - duration:
      nanoseconds: 2000000000
    message_count: 3
    path: extended_requests_0.3.0.mcap
    starting_time:
      nanoseconds_since_epoch: 100000000000
  message_count: 3
  relative_file_paths:
  - extended_requests_0.3.0.mcap
  ros_distro: rosbags
  starting_time:
    nanoseconds_since_epoch: 100000000000
  storage_identifier: mcap
  topics_with_message_count:
  - message_count: 3
    topic_metadata:
      name: /tokag/extended_requests
      offered_qos_profiles: ''
      serialization_format: cdr
      type: tokag_ros/msg/ExtendedRequest
      type_description_hash: 
        RIHS01_97b9b1f3f8cb77f3a9411e0958204286b19b1517ff416e694ea6ac6ae1b1ef1a
  version: 8
