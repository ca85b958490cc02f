"""Gives freed memory back to the system."""

import ctypes


def return_freed_memory() -> None:
    """glibc keeps freed pages for the thread that freed them, which may never want them again."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
