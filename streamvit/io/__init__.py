"""Bytes: in local files, in compressed streams and on servers. It knows nothing of tensors."""
