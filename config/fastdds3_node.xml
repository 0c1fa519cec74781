<?xml version="1.0" encoding="UTF-8"?>
<!-- The node loads this by default on Fast DDS 3, which renamed the elements of times.
     See "Clients that are killed" in docs/interfaces.md. -->
<profiles xmlns="http://www.eprosima.com">
  <!-- 32 MB hold several replies with images, so that no fragment is overwritten unread. -->
  <transport_descriptors>
    <transport_descriptor>
      <transport_id>large_replies</transport_id>
      <type>SHM</type>
      <segment_size>33554432</segment_size>
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="tokag" is_default_profile="true">
    <rtps>
      <userTransports>
        <transport_id>large_replies</transport_id>
      </userTransports>
    </rtps>
  </participant>
  <!-- Pull mode: a heartbeat announces each sample after 2 ms, and readers request it. -->
  <data_writer profile_name="pull_mode" is_default_profile="true">
    <times>
      <heartbeat_period>
        <sec>0</sec>
        <nanosec>2000000</nanosec>
      </heartbeat_period>
      <nack_response_delay>
        <sec>0</sec>
        <nanosec>0</nanosec>
      </nack_response_delay>
    </times>
    <propertiesPolicy>
      <properties>
        <property>
          <name>fastdds.push_mode</name>
          <value>false</value>
        </property>
      </properties>
    </propertiesPolicy>
  </data_writer>
</profiles>
