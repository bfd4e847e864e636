"""Finding sightings by appearance or by clothing, and grading the matches."""
