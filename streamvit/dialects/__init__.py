"""Dialects: each ecosystem's names and layouts, as tables that run in both directions.

`models.toml` defines the canonical form that every table in `tables/` maps to.
"""
