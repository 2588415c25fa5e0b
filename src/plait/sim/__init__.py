"""The "sim" target: loop IR interpreted on NumPy values, with every access checked for races."""
