"""The `local` runtime: replicas as processes on this machine."""
