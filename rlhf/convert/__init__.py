"""Turns a verl command line or launch script into a recipe."""
