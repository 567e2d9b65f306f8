"""A consistent copy of a home that is in use."""
