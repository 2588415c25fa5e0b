"""What runs compiled code: the thread pool, output memory, launching and the disk cache."""
