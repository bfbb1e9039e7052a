"""What a run starts from, who owns its folder, and whether it may resume."""
