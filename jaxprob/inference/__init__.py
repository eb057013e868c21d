"""What is built on fits: simulation, the bootstrap, profiles, tests and paths."""
