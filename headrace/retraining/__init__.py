"""Which documents a night trains on: those that are new, a replay of the old, and none of the gate or of junk."""
