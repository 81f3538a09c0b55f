name: test

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    if: github.event_name != 'schedule'
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest]
        python: ["3.10", "3.14"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      # The virtual GPU of these Macs gives wrong results and aborts (actions/runner-images#14380, pytorch#196582).
      # With a memory limit of a few bytes it cannot allocate, so the package counts it as absent. MPS is then
      # simulated here, as it always is in the Ubuntu jobs.
      - if: runner.os == 'macOS'
        name: Switch the virtual GPU off
        run: |
          echo PYTORCH_MPS_HIGH_WATERMARK_RATIO=0.000000001 >> "$GITHUB_ENV"
          echo PYTORCH_MPS_LOW_WATERMARK_RATIO=0.0 >> "$GITHUB_ENV"
      - run: scripts/install test
      - name: Make sure that no simulated-MPS test is skipped
        run: .venv/bin/devicekit info | grep -E '^mps +absent'
      - run: scripts/test

  # The tutorial as a newcomer runs it, on the virtual GPU. A failure may be that GPU's own, so it blocks nothing.
  virtual-gpu:
    if: github.event_name != 'schedule'
    runs-on: macos-latest
    continue-on-error: true
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: scripts/tutorial --total-frames 2000

  lint:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: scripts/install test,lint
      - run: .venv/bin/ruff check .
      - run: .venv/bin/ruff format --check .
      - run: .venv/bin/mypy

  # Each week: the newest torch and TorchRL, even where they are past the bounds in pyproject.toml.
  newest:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 40
    env:
      TORCH: "2.*"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: scripts/install test
      - run: .venv/bin/python -m pip install --upgrade torch torchrl
      - run: .venv/bin/devicekit info
      - run: scripts/test
