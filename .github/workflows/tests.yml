name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: astral-sh/setup-uv@v6
      - run: .ci/run

  # The runner's GPU is virtual. It shows that Apple's compiler accepts the kernels, and whether
  # their results are right there. Its timings say nothing of a real Mac.
  macos-arm64:
    runs-on: macos-15
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: astral-sh/setup-uv@v6
      - run: uv sync --frozen
      - name: Require Metal, or its tests would skip
        run: uv run --frozen python -c "import mlx.core as mx; assert mx.metal.is_available()"
      - name: Metal kernels
        run: uv run --frozen pytest tests/metal
      - name: Self-check on a real model
        if: ${{ !cancelled() }}
        run: uv run --frozen ds4 doctor --model HuggingFaceTB/SmolLM2-135M-Instruct
      - name: Other tests
        if: ${{ !cancelled() }}
        run: uv run --frozen pytest --ignore tests/metal
