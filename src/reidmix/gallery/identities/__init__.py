"""People: linking sightings into them, and the corrections of a user."""
