name: Checks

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

jobs:
  nox:
    name: ${{ matrix.os }}, ${{ matrix.sessions }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest, macos-latest]
        sessions:
          - ir decomp lowering schedule runtime debugging deploy
          - codegen_numba
          - without_triton
        # Triton exists only for Linux, and these sessions install it.
        include:
          - {os: ubuntu-latest, sessions: frontend}
          - {os: ubuntu-latest, sessions: codegen_triton bundle}
          - {os: ubuntu-latest, sessions: lint types imports versions packaging}
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # the session `packaging` installs from this clone
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m pip install nox
      - run: python -m nox --sessions ${{ matrix.sessions }}
