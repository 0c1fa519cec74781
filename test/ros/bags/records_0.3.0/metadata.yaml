rosbag2_bagfile_information:
  compression_format: ''
  compression_mode: ''
  custom_data: null
  duration:
    nanoseconds: 1000000000
  files:
  - duration:
      nanoseconds: 1000000000
    message_count: 2
    path: records_0.3.0.mcap
    starting_time:
      nanoseconds_since_epoch: 1000000000
  message_count: 2
  relative_file_paths:
  - records_0.3.0.mcap
  ros_distro: rosbags
  starting_time:
    nanoseconds_since_epoch: 1000000000
  storage_identifier: mcap
  topics_with_message_count:
  - message_count: 2
    topic_metadata:
      name: /tokag/records
      offered_qos_profiles: ''
      serialization_format: cdr
      type: tokag_ros/msg/RequestRecord
      type_description_hash: 
        RIHS01_57335e29375701d77552cd32e3301a75cd6914340822a3baeda48f00a530898a
  version: 8
