"""Frames and clips with redaction, and the export that holds them."""
