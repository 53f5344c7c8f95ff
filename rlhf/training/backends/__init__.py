"""A back end holds a role's model, and runs its passes."""
