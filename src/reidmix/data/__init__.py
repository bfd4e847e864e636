"""Readers and validation checks for labelled datasets."""
