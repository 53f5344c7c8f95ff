"""Advantages, losses and KL as pure torch functions over live tokens."""
