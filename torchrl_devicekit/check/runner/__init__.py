"""Building the env and its policy, and running them."""
