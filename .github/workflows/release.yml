# Builds the wheels for a tag and keeps them as artifacts. This workflow has never been run.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    runs-on: ubuntu-24.04
    container: debian:12
    strategy:
      fail-fast: false
      matrix:
        target: [linux-x86_64, linux-aarch64, windows-x64]
    steps:
      - run: apt-get update -qq && apt-get install -qq --yes bzip2 ca-certificates git python3
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: scripts/build-wheel.sh ${{ matrix.target }}
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: dist/*.whl

  # The same sources with Microsoft's compiler, on Windows itself.
  msvc:
    runs-on: windows-2022
    defaults:
      run:
        shell: cmd /C call {0}
    steps:
      - uses: actions/checkout@v4
      - uses: ilammy/msvc-dev-cmd@v1
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: build
          create-args: python=3.10 pip numpy cuda-nvcc-impl=12.9 dlpack
          init-shell: cmd.exe
      - run: pip wheel --no-deps --wheel-dir dist .
        env:
          CMAKE_ARGS: -DSEQFUSE_CUDA=ON
          CMAKE_GENERATOR: Ninja
      - run: pip install --no-index --find-links dist seqfuse && python tests/wheel/check_operators.py
      - uses: actions/upload-artifact@v4
        with:
          name: windows-x64-msvc
          path: dist/*.whl
