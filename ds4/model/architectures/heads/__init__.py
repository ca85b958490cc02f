"""Drafting networks that read the hidden states of the model they draft for, their target."""
