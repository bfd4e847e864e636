"""A camera's ignored regions, privacy masks and fixed objects, and applying them to what is stored."""
