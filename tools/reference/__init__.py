"""Writes docs/reference from the code. Run `python -m tools.reference` in the repository's root.

Only the data of click's and pydantic's objects is used, and never the text that they render,
which changes with their versions and with the terminal's width.
"""
