"""What the env libraries share."""
