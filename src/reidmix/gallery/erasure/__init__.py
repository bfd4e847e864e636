"""Deleting people or footage on request, without a trace. `retention.py` deletes by age or size."""
