"""Checks a cluster without a model, and names the remedy for each fault."""
