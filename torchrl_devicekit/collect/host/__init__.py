"""Acting on the CPU: the CPU copy, and the rule for who may use it."""
