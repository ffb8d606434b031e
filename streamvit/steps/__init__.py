"""The steps from an opened source to its tensors in the target's dialect.

Each takes a checkpoint and returns another, with lazy tensors and a config that fits them. One that
the options do not ask for returns the checkpoint as it is. `order.py` lists them.
"""
