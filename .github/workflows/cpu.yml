name: CPU

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: cpu-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2 # installs the server that remote models are tested on
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: test-models-1
      - name: Install nvcc, which compiles the CUDA source with no GPU
        run: sudo apt-get update -qq && sudo apt-get install -y -qq --no-install-recommends nvidia-cuda-toolkit
      - run: .ci/run
