"""The functions that implement the CLI commands."""
