"""Immutable data that every other layer shares."""
