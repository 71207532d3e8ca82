"""The fleet as a TOML file: `format` reads and writes it, and `sync` compares it with the bus."""
