"""Checkpoints that outlast the process. docs/disk-cache.md describes the files."""
