"""The threads behind the API: live cameras, stored jobs, and their scheduler."""
