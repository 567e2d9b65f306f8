"""Finding installed plugins, and keeping what they register."""
