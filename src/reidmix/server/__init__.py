"""`reidmix serve`: a web app, an HTTP API and live cameras over one gallery."""
