"""Decides where each role runs and how memory is used. Pure functions, with no Ray."""
