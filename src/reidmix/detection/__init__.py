"""Finding people in frames: detectors, and the scanner that chooses where and at which scale to run them."""
