"""Person detection and multi-object tracking."""
