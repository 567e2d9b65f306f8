"""The host: its state, and the decisions that it makes."""
