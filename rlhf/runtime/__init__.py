"""Carries a plan out on Ray: reserves its bundles, starts its workers and watches their calls."""
