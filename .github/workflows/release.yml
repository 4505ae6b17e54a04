# Builds the wheels and tries each without a compiler. A tag such as v0.2.0 also publishes them as a
# release on GitHub. The runners have no GPU: run scripts/test-gpu on the wheels before tagging.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - name: Check that the tag is the version
        if: github.ref_type == 'tag'
        run: grep -Fx "version = \"${GITHUB_REF_NAME#v}\"" pyproject.toml
      - uses: mamba-org/setup-micromamba@v2
      - run: scripts/wheel
      - uses: actions/upload-artifact@v4
        with:
          name: wheels
          path: dist/*.whl
          if-no-files-found: error

  try:
    needs: build
    runs-on: ubuntu-24.04
    container: python:${{ matrix.python }}-slim # which has no compiler, nvcc or isl
    strategy:
      matrix:
        include:
          - { python: "3.10", torch: torch==2.11.* }
          - { python: "3.11", torch: torch==2.11.* }
          - { python: "3.13", torch: torch }
    env:
      TORCH: ${{ matrix.torch }}
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: wheels
          path: dist
      - name: Install the wheel that fits
        run: |
          pip install --no-index --no-deps --find-links dist treefold
          pip install "$TORCH" 'treefold[layout]'
      - run: treefold --version | grep sm_120
      - run: treefold compare
      - name: Remove a model's copies
        run: |
          echo '<ir_version: 9, opset_import: ["": 18]> g (float[2, 3] x) => (float[2, 3] y) {
            t = Transpose(x)  r = Relu(t)  y = Transpose(r) }' >model.onnxtxt
          python -c 'import onnx; onnx.save(onnx.load("model.onnxtxt"), "model.onnx")'
          treefold layout model.onnx -o out.onnx

  publish:
    if: github.ref_type == 'tag'
    needs: try
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: wheels
          path: dist
      - run: gh release create "$GITHUB_REF_NAME" dist/*.whl --repo "$GITHUB_REPOSITORY" --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
