"""File formats: documents that people write, logs and snapshots."""
