"""Runs the Metal kernels, for the shapes at which they proved right and fast on this Mac."""
