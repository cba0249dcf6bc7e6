name: Test

on:
  push:
    branches-ignore: [main] # site.yml calls this for main, before it publishes
  pull_request:
  workflow_call:
  workflow_dispatch:

permissions:
  contents: read

env:
  # The kernels are interpreted here, but torch's wheel brings several GB of CUDA libraries.
  PIP_NO_CACHE_DIR: "1"

jobs:
  tested:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: .ci/run

  oldest-torch:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: python -m venv .venv && .venv/bin/pip install "torch==2.10.*"
      - run: make unit VERSIONS=own-torch
      - name: Installing left torch in place
        run: .venv/bin/pip freeze | grep '^torch==2\.10\.'
