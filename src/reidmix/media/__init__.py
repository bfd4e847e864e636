"""Images, videos and box files."""
