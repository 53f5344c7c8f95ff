"""Reinforcement learning for language models on Ray. `docs/extending.md` names the public API."""
