"""Child processes: starting them, talking to them and ending them."""
