name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, make: make }
          - { runner: ubuntu-24.04-arm, make: make }
          - { runner: macos-15, make: make }
          - { runner: windows-2025, make: .\make.cmd }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Trust Debian's archive, which the Arm emulator comes from
        if: matrix.runner == 'ubuntu-24.04'
        run: sudo apt-get update -qq && sudo apt-get install -qqy debian-archive-keyring
      - run: ${{ matrix.make }} run
      - run: ${{ matrix.make }} test
