"""Weights in blocks, in 4 or 8 bits, with activations left in float."""
