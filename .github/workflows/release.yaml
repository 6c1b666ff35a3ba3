# Builds the wheel, the archive and the image from a tag, and attaches them to a draft release. It publishes nothing.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  version:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - name: Check that the tag is the version
        run: grep --fixed-strings --line-regexp "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml

  wheel:
    needs: version
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: PyO3/maturin-action@v1
        with:
          manylinux: "2_28"
          rust-toolchain: stable
          args: --release --out dist
          # Git in the container would not trust the checkout's owner.
          docker-options: -e MKML_COMMIT=${{ github.sha }}
      - name: Install it, and run its self-test
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install dist/*.whl
          "$RUNNER_TEMP/venv/bin/mkml" selftest --device cpu
      - uses: actions/upload-artifact@v4
        with: {name: wheel, path: dist/*.whl}

  archive:
    needs: version
    # The oldest runner, since the binary needs the glibc that it was built with.
    runs-on: ubuntu-22.04
    steps:
      - uses: actions/checkout@v5
      - run: rustup update stable && scripts/package
      - uses: actions/upload-artifact@v4
        with: {name: archive, path: target/package/*.tar.gz*}

  image:
    needs: version
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - name: Build it, and run its self-test
        run: |
          version=${GITHUB_REF_NAME#v}
          docker build --build-arg MKML_COMMIT="$GITHUB_SHA" --tag "mkml:$version" .
          docker run --rm "mkml:$version" selftest --device cpu
          docker save "mkml:$version" | gzip > "mkml-$version-image.tar.gz"
      - uses: actions/upload-artifact@v4
        with: {name: image, path: mkml-*-image.tar.gz}

  draft:
    needs: [wheel, archive, image]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with: {path: files, merge-multiple: true}
      - run: gh release create "$GITHUB_REF_NAME" files/* --draft --notes "CHANGELOG.md has the changes and the upgrade steps."
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
