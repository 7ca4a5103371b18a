"""Hydra groups, and one short file for each config name."""
