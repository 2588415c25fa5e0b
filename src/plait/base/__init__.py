"""What every other package speaks of: errors, dtypes, source lines, symbolic sizes, the disk cache."""
