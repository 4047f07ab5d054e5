# Each job adds its own run file to the results branch. report.yml reads them in the morning.
name: Nightly

on:
  schedule:
    - cron: "17 0 * * *"
  workflow_dispatch:

permissions:
  contents: write

# A job whose runner is down is still queued a day later. The next night replaces it.
concurrency:
  group: nightly
  cancel-in-progress: true

jobs:
  run:
    name: ${{ matrix.platform }} ${{ matrix.part }}
    runs-on: [self-hosted, "${{ matrix.platform }}"]
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        platform: [cuda, rocm, npu]
        part: [--shard 1/2, --shard 2/2, --check speed]
    steps:
      - uses: actions/checkout@v5
      - name: Install beside the runner's own torch and Triton
        run: python3 -m pip install --quiet .
      - name: Run
        timeout-minutes: 110
        run: >-
          python3 -m harness run --platform ${{ matrix.platform }} --require-device --level full
          ${{ matrix.part }} -q --junitxml junit.xml
      - name: Keep the results, even of a run that was cut short
        if: always()
        run: python3 -m harness history push
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: junit-${{ matrix.platform }}-${{ strategy.job-index }}
          path: junit.xml
