"""The ops that a model's passes call, and the kernels that speed them up.

Start at ops.py, which is the interface and holds the reference op that each kernel must match.
selection.py picks the backend for this machine: cpu/, metal/, or the reference ops alone.
"""
