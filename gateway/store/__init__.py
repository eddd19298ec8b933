"""The database: the record and the queue."""
