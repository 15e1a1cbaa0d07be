"""CPU rules with loops of their own. Those that run in the tile loop are in `passes`."""
