"""Metal kernel sources and their launchers."""
