"""Makes a quantized copy of a model, and measures how far it is from the original.

Start at `copy.quantize`. Nothing here holds a whole model in memory.
"""
