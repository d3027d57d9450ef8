name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  lint:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python -m pip install --no-cache-dir --editable '.[dev]'
      - run: ruff check . && ruff format --check . && mypy && lint-imports
      - run: .ci/check-install wheel

  test:
    name: ${{ matrix.system }}, Python ${{ matrix.python }}
    runs-on: ${{ matrix.system }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        # Ray supports a cluster of several nodes on Linux only.
        include:
          - { system: ubuntu-latest, python: "3.11", flags: "" }
          - { system: ubuntu-latest, python: "3.13", flags: "" }
          - { system: macos-latest, python: "3.12", flags: --ignore=tests/distributed/test_ray_cluster.py }
          - { system: windows-latest, python: "3.12", flags: --ignore=tests/distributed/test_ray_cluster.py }
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install --no-cache-dir --editable '.[test]'
      - name: Train once, which fills the cache of kernels for all test processes
        run: paceline train CartPole-v1 --steps 1 --out "$RUNNER_TEMP/run"
      - run: python -m pytest --numprocesses auto --dist loadfile ${{ matrix.flags }}
