# Needs a self-hosted runner labelled `gpu`, and the repository variable GPU_RUNNER set to true: see docs/developing.md.
name: GPU

# No pull_request trigger: a fork's code must never reach the runner. A branch of this repository runs on its push.
on:
  push:
  workflow_dispatch:
    inputs:
      benchmark:
        description: Measure the 7B shapes too
        type: boolean
        default: false

permissions:
  contents: read

concurrency:
  group: gpu-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    if: vars.GPU_RUNNER == 'true'
    runs-on: [self-hosted, gpu]
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Build, and run pytest -m gpu with a skip as a failure
        run: python3 bench/gpu.py --out gpu.json --steps build test ${{ inputs.benchmark && 'measure' || '' }}
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: gpu
          path: gpu.json
