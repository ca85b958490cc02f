"""Metal kernels and their launchers, which take plain arrays and know nothing else of ds4.

library.py turns a .metal file into a kernel. Each other module launches one group of kernels.
"""
