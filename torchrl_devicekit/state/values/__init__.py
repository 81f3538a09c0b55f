"""Single values as saved state: generators, plain data and tensors. They know no env, so every layer may use them."""
