# Every role on the same bundles.
name: shared
