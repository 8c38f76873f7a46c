"""ELF objects: reading, writing and linking them."""
