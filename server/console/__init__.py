"""The coordinator's read-only page."""
