"""Hydra groups. Each file lists only what differs from the defaults in common.config."""
