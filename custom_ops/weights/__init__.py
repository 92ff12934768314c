"""How weights are held: the neutral 4-bit form, the devices' layouts, the head's screen, and checksums."""
