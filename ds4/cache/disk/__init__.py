"""Checkpoints that outlast the process. Start at `tier`. docs/disk-cache.md describes the files."""
