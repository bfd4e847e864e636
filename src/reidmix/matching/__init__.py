"""Comparing embeddings: similarity, re-ranking, camera calibration, thresholds, clustering and LSH."""
