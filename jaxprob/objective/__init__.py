"""Model and data in; value, gradient and curvature out. Only this layer knows of blocks, devices and compiling."""
