name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # It fetches actionlint, and the Python for Windows that runs under Wine.
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: ${{ runner.temp }}/bin/micromamba
          init-shell: none
      - run: echo "$RUNNER_TEMP/bin" >> "$GITHUB_PATH"
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/ort-core-tests
            ~/.cache/ccache
            ~/.cache/pip
            ~/.cache/zig
          key: tests-${{ hashFiles('pyproject.toml', 'tests/support/models.py', 'tests/support/recipes/*') }}
      - run: .ci/run

  wheels:
    uses: ./.github/workflows/release.yml
