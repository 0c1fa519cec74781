cmake_minimum_required(VERSION 3.22)
project(tokag_ros)

find_package(ament_cmake REQUIRED)
find_package(ament_cmake_python REQUIRED)
find_package(rosidl_default_generators REQUIRED)
set(message_dependencies action_msgs builtin_interfaces geometry_msgs sensor_msgs std_msgs)
foreach(dependency ${message_dependencies})
  find_package(${dependency} REQUIRED)
endforeach()

rosidl_generate_interfaces(${PROJECT_NAME}
  msg/Affordance.msg
  msg/AnsweredRequest.msg
  msg/Articulation.msg
  msg/DetectedObject.msg
  msg/ExtendedRequest.msg
  msg/Grasp.msg
  msg/InstanceGrasps.msg
  msg/Opening.msg
  msg/Region.msg
  msg/RequestRecord.msg
  msg/Scene.msg
  msg/SupportSurface.msg
  msg/Timing.msg
  srv/DetectObjects.srv
  srv/FindPlacement.srv
  srv/GraspAffordance.srv
  srv/GroundAffordance.srv
  srv/TeachAffordance.srv
  action/TrackAffordance.action
  DEPENDENCIES ${message_dependencies}
)

# rosidl exports NumPy's include folder. CMake forbids that when the folder lies in the source tree,
# as it does with a virtual environment in the checkout.
set(bindings ${PROJECT_NAME}__rosidl_generator_py)
get_property(includes TARGET ${bindings} PROPERTY INTERFACE_INCLUDE_DIRECTORIES)
set_property(TARGET ${bindings} PROPERTY INTERFACE_INCLUDE_DIRECTORIES "$<BUILD_INTERFACE:${includes}>")

# rosidl owns the installed Python package and its __init__.py, so the subpackages go into it.
set(python_package "${PYTHON_INSTALL_DIR}/${PROJECT_NAME}")
install(FILES ${PROJECT_NAME}/arrays.py ${PROJECT_NAME}/strict_yaml.py
  DESTINATION "${python_package}")
file(GLOB subpackages CONFIGURE_DEPENDS "${PROJECT_NAME}/*/__init__.py")
foreach(init ${subpackages})
  get_filename_component(subpackage "${init}" DIRECTORY)
  install(DIRECTORY "${subpackage}" DESTINATION "${python_package}"
    PATTERN "__pycache__" EXCLUDE
    PATTERN "presets" EXCLUDE
  )
endforeach()
# In the source, core/presets is a link to config/.
install(DIRECTORY config/ DESTINATION "${python_package}/core/presets" PATTERN "*.rviz" EXCLUDE)
# Bag replay writes these into its bags; a pip install has no ament index to find them by.
install(DIRECTORY msg DESTINATION "${python_package}")
install(DIRECTORY config launch DESTINATION share/${PROJECT_NAME} PATTERN "__pycache__" EXCLUDE)

# lib/ is for `ros2 run` and bin/ for the PATH. Both start the python3 that is active at run time,
# which is how a package built by the system's colcon finds torch in a virtual environment.
install(PROGRAMS scripts/tokag scripts/tokag_node DESTINATION lib/${PROJECT_NAME})
install(PROGRAMS scripts/tokag scripts/tokag_node DESTINATION bin)

if(BUILD_TESTING)
  find_package(ament_cmake_pytest REQUIRED)
  ament_add_pytest_test(pytest test
    PYTHON_EXECUTABLE python3
    WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
    TIMEOUT 3600
  )
endif()

ament_export_dependencies(rosidl_default_runtime)
ament_package()
