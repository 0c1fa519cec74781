name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  distro:
    name: ROS 2 ${{ matrix.distro }}
    runs-on: ubuntu-24.04
    container: ros:${{ matrix.distro }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        distro: [humble, jazzy, lyrical]
    env:
      # The tests of launch, tf2, the ros2 command and cv_bridge fail where they would skip.
      TOKAG_REQUIRE_ROS: "1"
    steps:
      - uses: actions/checkout@v4
        with:
          path: src/tokag_ros
          persist-credentials: false
      - name: Install dependencies
        run: |
          apt-get update
          apt-get install --yes --no-install-recommends python3-venv
          rosdep update --rosdistro "$ROS_DISTRO"
          rosdep install --from-paths src --ignore-src --rosdistro "$ROS_DISTRO" --default-yes
          python3 -m venv --system-site-packages /opt/venv
          /opt/venv/bin/pip install --upgrade pip
          cd src/tokag_ros
          /opt/venv/bin/pip install -c locks/jazzy.txt --no-deps torch torchvision --index-url https://download.pytorch.org/whl/cpu
          /opt/venv/bin/pip install -c locks/jazzy.txt -r requirements.txt -r requirements-dev.txt
      - name: Build with the system's colcon
        run: |
          # shellcheck source=/dev/null
          source "/opt/ros/$ROS_DISTRO/setup.bash"
          colcon build --event-handlers console_direct+
      - name: Test
        run: |
          # shellcheck source=/dev/null
          source install/setup.bash
          export PATH="/opt/venv/bin:$PATH"
          colcon test --return-code-on-test-failure --event-handlers console_direct+
          colcon test-result --verbose

  wheels:
    name: Checks and tests without a ROS install
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - name: Install torch without CUDA, to fit the runner's disk
        run: |
          python3 -m venv .venv
          .venv/bin/pip install -c locks/jazzy.txt --no-deps torch torchvision --index-url https://download.pytorch.org/whl/cpu
      - run: .ci/run
