"""The target `gguf`: each tensor's type, the metadata, and the files that go together."""

TARGET = "gguf"
