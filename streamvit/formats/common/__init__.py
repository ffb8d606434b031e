"""The encodings that formats are built on, and the checks that all their readers make."""
