"""Moves the bytes of a plan, in slabs, on threads. It knows neither formats nor models."""
