# For builds on the ROS 2 wheels, passed as CMAKE_PROJECT_INCLUDE.

# The wheels' imported targets name include directories that do not exist, which is an error.
function(drop_missing_include_directories)
  get_directory_property(targets IMPORTED_TARGETS)
  foreach(target ${targets})
    get_property(directories TARGET ${target} PROPERTY INTERFACE_INCLUDE_DIRECTORIES)
    foreach(directory ${directories})
      if(IS_ABSOLUTE "${directory}" AND NOT EXISTS "${directory}")
        list(REMOVE_ITEM directories "${directory}")
      endif()
    endforeach()
    set_property(TARGET ${target} PROPERTY INTERFACE_INCLUDE_DIRECTORIES ${directories})
  endforeach()
endfunction()

# Parsing the same C++ headers for each interface is most of the build's time. The other generated
# sources conflict with each other in one translation unit.
function(enable_unity_builds)
  foreach(typesupport cpp fastrtps_c fastrtps_cpp)
    set_target_properties(${PROJECT_NAME}__rosidl_typesupport_${typesupport}
      PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  endforeach()
endfunction()

cmake_language(DEFER CALL drop_missing_include_directories)
cmake_language(DEFER CALL enable_unity_builds)
