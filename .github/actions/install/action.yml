name: Install
description: The harness with its pinned packages and a CPU build of torch, on a hosted runner

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: "3.11"
    - shell: bash
      env:
        PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      run: |
        make install
        echo "$PWD/.venv/bin" >> "$GITHUB_PATH"
