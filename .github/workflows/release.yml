# Builds the wheels of a tag, tries each on its own processor, and puts them in a draft release.
name: release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    strategy:
      matrix:
        processor: [x86_64, aarch64]
    steps:
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v2
      - name: Install the version of Rust that Cargo.toml names
        run: rustup default "$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)"
      - run: scripts/wheels ${{ matrix.processor }}
      - name: Check that the tag is the wheel's version
        run: ls dist/dltop_profiler-"${GITHUB_REF_NAME#v}"-*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.processor }}
          path: dist/*.whl

  try:
    needs: build
    strategy:
      matrix:
        include:
          - { processor: x86_64, runner: ubuntu-24.04 }
          - { processor: aarch64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: grep -E '^(torch|numpy)==' tests/requirements.txt | xargs pip install
      - uses: actions/download-artifact@v5
        with:
          name: ${{ matrix.processor }}
          path: dist
      - uses: ./
        with:
          command: python tests/programs/decoder.py --fixed
          arguments: --deny repeated-op
          wheel: dist
          upload-sarif: false

  draft:
    needs: try
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/*.whl --draft --verify-tag --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
