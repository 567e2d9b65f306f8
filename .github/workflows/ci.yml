# Runs the same tox environments as .ci/run, each in a job of its own. tests/test_workflow.py fails
# if the lists here and tox.ini disagree. actionlint checks this file, but it has never run on GitHub.
name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  TOX_REQUIREMENT: tox~=4.71.0

jobs:
  hosted:
    name: ${{ matrix.tox }} (Python ${{ matrix.python }})
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11"]
        tox:
          - lint
          - tests
          - slow
          - packaging
          - frameworks
          - docs
          - stacks
          - lowest
          - old-python
          - mpi
          - ray
          - paddle-ps
          - browser # the runner's image has `chromium`
          - example-plugins
        include:
          - python: "3.15"
            tox: newest-python
          - python: "3.15"
            tox: slow
    steps:
      - uses: actions/checkout@v5
        with:
          # Some tests run the first release, which they take from the history.
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Install micromamba
        if: contains(fromJSON('["docs", "old-python", "mpi"]'), matrix.tox)
        uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      # Ubuntu 24.04 denies these to ordinary users. The MPI and Ray tests run in one.
      - name: Allow user namespaces
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - run: python -m pip install "$TOX_REQUIREMENT"
      - run: tox run -e ${{ matrix.tox }}

  # The oldest Python that Oarlock runs on is Debian 12's own, 3.11.2.
  debian:
    name: ${{ matrix.tox }}
    runs-on: ubuntu-24.04
    container:
      image: debian:12
      # Something has to reap the processes that jobs leave behind.
      options: --init
    timeout-minutes: 30
    strategy:
      matrix:
        tox: [system-python, tests, slow]
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends ca-certificates git python3-venv
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
      - run: python3 -m venv /opt/tox && /opt/tox/bin/pip install "$TOX_REQUIREMENT"
      - run: /opt/tox/bin/tox run -e ${{ matrix.tox }}

  # `cluster` and `slurm` cannot run on GitHub's own runners, which are Ubuntu with cgroup v2. They
  # need root on x86-64 Debian 12, booted with cgroup v1, and they install Debian's packages. `root`
  # needs root and a cgroup that it may divide, and is kept with them.
  #
  # SO THIS JOB IS SKIPPED, AND THOSE THREE ARE NOT TESTED, until you register such a machine as a
  # runner that runs as root, has micromamba, and has the label below, and then set the repository
  # variable SELF_HOSTED to `true`. Use a machine that you can throw away. The job does not run for
  # pull requests. But a pull request can edit this file, so also require approval for workflows
  # from forks.
  self-hosted:
    name: ${{ matrix.tox }}
    if: vars.SELF_HOSTED == 'true' && github.event_name != 'pull_request'
    runs-on: [self-hosted, debian-12-cgroup-v1]
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        tox: [root, cluster, slurm]
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends chromium fonts-dejavu-core git iproute2 python3-venv
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
      - run: python3 -m venv "$RUNNER_TEMP/tox" && "$RUNNER_TEMP/tox/bin/pip" install "$TOX_REQUIREMENT"
      # The clusters' unprivileged users run the Pythons that tox installs.
      - run: umask 022 && "$RUNNER_TEMP/tox/bin/tox" run -e ${{ matrix.tox }}
