"""Arithmetic on shapes and meshes. Nothing here communicates or keeps state."""
