"""Moves bytes to a sink, in slabs, on threads. It knows no particular format, and no models."""
