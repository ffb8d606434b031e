"""Dialects: each ecosystem's names and layouts, as tables that run in both directions.

Every table in `tables/` maps to the canonical form of `models/families/`.
"""
