"""File formats, one module each, and the folders of shards that any of them can make."""
