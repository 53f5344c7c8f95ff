# The rollout replicas on bundles of their own.
name: split
