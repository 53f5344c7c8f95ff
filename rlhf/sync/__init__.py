"""Moves the actor's weights to the engines in buckets, and proves that they arrived."""
