"""Quantized storage: how each scheme is found, turned into floats, and made from them."""
