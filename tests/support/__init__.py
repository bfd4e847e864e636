"""Fixtures' building blocks and helpers that several test modules share."""
