"""From the handles of a source to those of its output. Nothing here reads a tensor's data."""
