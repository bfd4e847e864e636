"""The routes below `/api`. They hold no logic, and no GET request links or writes."""
