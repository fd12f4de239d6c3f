# Save as .github/workflows/session-service.yml
name: session service

on: [push, pull_request]

permissions:
  contents: read

jobs:
  kit:
    # This runner has a Docker engine, so testcontainers starts PostgreSQL.
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      # Your project, which depends on adk-session-store.
      - run: pip install . pytest "testcontainers>=4.15"
      - run: pytest -ra test_on_postgresql.py
