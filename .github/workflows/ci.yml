name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
          micromamba-binary-path: ${{ runner.temp }}/micromamba
      - run: .ci/run
        env:
          MICROMAMBA: ${{ runner.temp }}/micromamba
