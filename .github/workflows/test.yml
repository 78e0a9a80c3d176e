name: test
on: [push, pull_request]

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the tests install earlier releases
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install --yes libllvm19 nginx ocl-icd-libopencl1 pocl-opencl-icd
      - run: ./dev pip install --editable ".[dev,thneed]"
      - run: ./dev ruff check . && ./dev mypy
      - run: ./dev scons -j4 && ./dev python -m modeld
      - run: ./dev scons -j4 profile=cross-arm64 bundle
      # The real models are not in the repository. Without CI set, the tests that need them skip.
      - run: env -u CI ./dev pytest
      - run: env -u CI ./dev pytest tests/slow
