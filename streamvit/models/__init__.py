"""Models in canonical form, and the edits to them. It knows no ecosystem's names.

The files in `families/` define that form: Q, K and V apart, one tensor for each expert, and
torch's layouts.
"""
