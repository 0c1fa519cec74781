<?xml version="1.0"?>
<?xml-model href="http://download.ros.org/schema/package_format3.xsd" schematypens="http://www.w3.org/2001/XMLSchema"?>
<package format="3">
  <name>tokag_ros</name>
  <version>0.2.0</version>
  <description>
    Zero-shot affordance grounding: turns an action and an object, such as "hold" and "cup", into a
    heatmap and a surface pose, from the attention of a vision-language model.
  </description>
  <maintainer email="maintainers@users.noreply.tokagros.example">tokag_ros maintainers</maintainer>
  <license>Apache-2.0</license>

  <!-- torch, transformers and rosbags come from pip: see requirements.txt. -->

  <buildtool_depend>ament_cmake</buildtool_depend>
  <buildtool_depend>ament_cmake_python</buildtool_depend>
  <buildtool_depend>rosidl_default_generators</buildtool_depend>

  <depend>action_msgs</depend>
  <depend>builtin_interfaces</depend>
  <depend>geometry_msgs</depend>
  <depend>sensor_msgs</depend>
  <depend>std_msgs</depend>

  <exec_depend>ament_index_python</exec_depend>
  <!-- For the example client. -->
  <exec_depend>cv_bridge</exec_depend>
  <exec_depend>diagnostic_msgs</exec_depend>
  <exec_depend>launch</exec_depend>
  <exec_depend>launch_ros</exec_depend>
  <exec_depend>lifecycle_msgs</exec_depend>
  <exec_depend>python3-numpy</exec_depend>
  <exec_depend>python3-yaml</exec_depend>
  <exec_depend>rcl_interfaces</exec_depend>
  <exec_depend>rclpy</exec_depend>
  <exec_depend>ros2bag</exec_depend>
  <exec_depend>ros2launch</exec_depend>
  <exec_depend>rosbag2_storage_default_plugins</exec_depend>
  <!-- Result bags are MCAP, which is not among Humble's default plugins. -->
  <exec_depend>rosbag2_storage_mcap</exec_depend>
  <exec_depend>rosidl_default_runtime</exec_depend>
  <exec_depend>tf2_msgs</exec_depend>
  <exec_depend>tf2_ros</exec_depend>
  <exec_depend>tf2_ros_py</exec_depend>
  <exec_depend>visualization_msgs</exec_depend>

  <!-- For examples/moveit_pick_and_place.py. The moveit metapackage has the planners. -->
  <exec_depend condition="$TOKAG_MOVEIT == 1">control_msgs</exec_depend>
  <exec_depend condition="$TOKAG_MOVEIT == 1">moveit</exec_depend>
  <exec_depend condition="$TOKAG_MOVEIT == 1">moveit_msgs</exec_depend>
  <exec_depend condition="$TOKAG_MOVEIT == 1">moveit_py</exec_depend>
  <exec_depend condition="$TOKAG_MOVEIT == 1">shape_msgs</exec_depend>

  <test_depend>ament_cmake_pytest</test_depend>
  <test_depend>ros2run</test_depend>
  <test_depend>ros2service</test_depend>
  <test_depend>rosgraph_msgs</test_depend>

  <member_of_group>rosidl_interface_packages</member_of_group>

  <export>
    <build_type>ament_cmake</build_type>
  </export>
</package>
