"""Parameter specs, and the flat vector of coordinates that solvers move."""
