"""Metal kernels and their launchers, which take plain data and run no other code of ds4.

library.py turns a .metal file into a kernel. Each other module launches one group of kernels.
"""
