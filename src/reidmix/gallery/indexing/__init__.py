"""From files and frames to stored sightings: discovery, extraction, and the commit."""
