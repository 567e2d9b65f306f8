"""Step 4: start an admitted job's replicas, watch them, and restart or end the job."""
