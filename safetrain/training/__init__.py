"""Everything that stands on Lightning."""
