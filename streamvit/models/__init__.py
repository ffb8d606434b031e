"""Models in canonical form, and the edits to them. It knows no ecosystem's names.

`families.toml` defines that form: Q, K and V apart, and torch's layouts.
"""
