# The node on ROS 2 Lyrical, for a workstation with an NVIDIA GPU. PyPI's torch brings the CUDA
# libraries and the NVIDIA Container Toolkit brings the driver, so no CUDA base image is needed.
ARG DISTRO=lyrical
FROM ros:${DISTRO}-ros-base
SHELL ["/bin/bash", "-o", "pipefail", "-c"]
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
WORKDIR /opt/tokag

# The dependencies come first, so that a change to the code does not download torch again.
COPY package.xml requirements.txt locks/jazzy.txt src/tokag_ros/
# ROS's apt repository keeps only the newest version of a package, so there is nothing to pin.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3-venv \
    && rosdep update --rosdistro "$ROS_DISTRO" \
    && rosdep install --from-paths src --ignore-src --rosdistro "$ROS_DISTRO" --default-yes \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv --system-site-packages /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir --constraint src/tokag_ros/jazzy.txt \
        --requirement src/tokag_ros/requirements.txt

COPY . src/tokag_ros/
# hadolint ignore=SC1091
RUN . "/opt/ros/$ROS_DISTRO/setup.sh" \
    && colcon build --cmake-args -DCMAKE_BUILD_TYPE=Release -DBUILD_TESTING=OFF \
    && rm -rf build log \
    && install --directory --owner ubuntu /models

# Fast DDS's shared memory works only between processes of one user, and 1000 is the usual one.
USER 1000
ENV PATH=/opt/venv/bin:$PATH HF_HOME=/models
WORKDIR /home/ubuntu
ENTRYPOINT ["/bin/bash", "-c", "source /opt/tokag/install/setup.bash && exec \"$@\"", "--"]
CMD ["ros2", "launch", "tokag_ros", "tokag.launch.py"]
