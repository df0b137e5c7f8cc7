"""`swiftguard size`: the memory that a command needs, from its rehearsal on emulated cards that are large enough."""
