name: CI

on: [push, pull_request]

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    # The system tests build Debian guests and boot them in namespaces, which needs a privileged Debian host.
    container:
      image: debian:12
      options: --privileged --init --volume /var/tmp:/var/tmp --volume /tmp:/tmp
    steps:
      - run: apt-get update -qq && apt-get install -qq git ca-certificates bzip2
      - uses: actions/checkout@v4
        with:
          # The upgrade tests build the earlier releases from their commits.
          fetch-depth: 0
      - run: git config --global --add safe.directory '*'
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: .ci/run
      - uses: actions/upload-artifact@v4
        with:
          name: packages
          path: |
            dist/*.deb
            dist/*.rpm
          if-no-files-found: error
