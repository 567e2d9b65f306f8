"""The detached process that runs a home's jobs: one at a time, and only while any is live."""
