"""Step 1: read a job file, check the job, and store it."""
