"""Benchmarks, and the sample checkpoints that they, the demo and the tests share."""
