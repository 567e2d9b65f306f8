"""Step 2: the SQLite file that holds jobs, queues and events. No other package has any SQL."""
