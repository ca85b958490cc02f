"""The models on this machine: listing, pulling, quantizing and removing them.

Start at `catalogue.Catalogue`, which turns a name into a `local_model.LocalModel`.
"""
