"""Scripts to read and to run. The tests and the benchmark import them."""
