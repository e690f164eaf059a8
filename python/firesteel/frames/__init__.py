"""The cache of frames: a later process runs a frame's compiled code without tracing it."""
