name: tests

on:
  push:
    branches: [main]
  pull_request:
  # Nothing is pinned, so each week's run takes the newest ADK.
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

jobs:
  tests:
    # Docker answers here, so the tests take PostgreSQL and MariaDB from testcontainers.
    # Only the fault tests, which crash their servers, use the local binaries that .ci/run installs.
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.x"]
    steps:
      - uses: actions/checkout@v4
        with:
          # tests/released runs the last release, which it takes from the history.
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: mamba-org/setup-micromamba@v2
      - run: bash .ci/run

  versions:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        tox: [mysql80, mysql84, mysql9, postgresql13, postgresql18, adk200, adk2110, lowest]
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: bash .ci/run
        env:
          TOXENV: ${{ matrix.tox }}

  citus:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - name: Start a coordinator and two workers
        # On the host's network, the tests and the coordinator reach a worker under the same address.
        run: |
          for port in 9700 9701 9702; do
            docker run --detach --network host --env PGPORT="$port" --env POSTGRES_HOST_AUTH_METHOD=trust \
              citusdata/citus:13 postgres -c wal_level=logical -c listen_addresses=localhost
          done
          micromamba create --yes --prefix "$RUNNER_TEMP/client" -c conda-forge postgresql=17
          PATH="$RUNNER_TEMP/client/bin:$PATH"
          echo "$RUNNER_TEMP/client/bin" >> "$GITHUB_PATH"
          for port in 9700 9701 9702; do
            timeout 60 sh -c "until pg_isready --host localhost --port $port; do sleep 1; done"
          done
          psql "$TEST_CITUS_URL" -v ON_ERROR_STOP=1 -c "SELECT citus_set_coordinator_host('localhost', 9700)" \
            -c "SELECT citus_add_node('localhost', 9701)" -c "SELECT citus_add_node('localhost', 9702)"
      - run: bash .ci/run
    env:
      TOXENV: citus
      TEST_CITUS_URL: postgresql://postgres@localhost:9700/postgres
