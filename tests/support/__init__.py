"""What test modules share: oracles, random cases and meshes."""
