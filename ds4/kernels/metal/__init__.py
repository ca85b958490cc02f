"""Runs the Metal kernels, for the shapes at which they proved right and fast on this Mac.

Start at ops.py. A case is one kernel at one shape, with the inputs to try it on. calibration.py
has check.py judge each case and step_check.py the whole decode step, and store.py keeps the
verdicts. The kernels themselves are in the top-level metal/ folder.
"""
