"""What every layer uses: checks, settings, optional imports, numerics, storage and ranks."""
