"""The typed schema, and its composition from presets, a recipe and overrides."""
