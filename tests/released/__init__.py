"""Holds what release 1 offered and stored. Additions pass, and removals fail.

`version_1/` was written by that release, through `record.py`. Never write it again.
"""
