"""Many conversions from one file, on this machine or on a cluster."""
