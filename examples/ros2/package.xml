<?xml version="1.0"?>
<package format="3">
  <name>classifier</name>
  <version>1.0.0</version>
  <description>Says what a camera sees, with a model that scons-tinygrad compiles</description>
  <maintainer email="you@example.com">You</maintainer>
  <license>TODO</license>
  <buildtool_depend>ament_cmake</buildtool_depend>
  <depend>rclcpp</depend>
  <depend>sensor_msgs</depend>
  <depend>std_msgs</depend>
  <export><build_type>ament_cmake</build_type></export>
</package>
