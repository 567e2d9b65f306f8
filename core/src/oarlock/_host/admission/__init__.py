"""Who runs next. Pure: no store, no clock and no I/O of its own."""
