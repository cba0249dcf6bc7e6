# Finds what a new release of another package breaks, while `make` stays on constraints.txt.
name: Newest versions

on:
  schedule:
    - cron: "23 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

env:
  PIP_NO_CACHE_DIR: "1"
  VERSIONS: newest

jobs:
  newest:
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.x"] # the oldest that is supported, and the newest
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
          check-latest: true
      - run: make verify
      - run: .ci/run
      - name: What differs from the tested versions
        if: ${{ !cancelled() }}
        run: make constraints && git diff --unified=0 constraints.txt
