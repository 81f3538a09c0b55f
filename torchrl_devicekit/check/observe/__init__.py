"""What can be seen of an env and of its runs. Nothing here judges."""
