"""Counts of people and their dwell times."""
