"""Step 3: decide which queued jobs may start, and which must give way."""
