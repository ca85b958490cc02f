"""C++ kernels for x86-64 Linux, where MLX's own CPU build is scalar.

Start at ops.py. build.py compiles src/ at the first start, and check.py tries the result.
"""
