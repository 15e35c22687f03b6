"""Views of a network for people and scripts: its layers, their cost, its graph and its health."""
