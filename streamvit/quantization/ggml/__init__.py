"""The block types of llama.cpp, which a GGUF holds."""
