"""A gallery on disk: the SQLite database, the blob store and the embedding files. No other package contains SQL."""
