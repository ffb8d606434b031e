"""Files on servers, read by ranges. This package knows nothing of tensors."""
