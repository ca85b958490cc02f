"""Metal kernels and their launchers. They take plain arrays and know nothing else of ds4."""
