"""Model implementations and their interface. Shape suffixes follow `distmc.ops`."""
