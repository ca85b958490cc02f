"""Runs suites against a server, and decides which replies count. Start at `run.py`."""
