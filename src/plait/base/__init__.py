"""What every other package speaks of: errors, dtypes, source lines and symbolic sizes."""
