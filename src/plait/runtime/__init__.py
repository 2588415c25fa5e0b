"""What runs compiled code: the thread pool, output memory and launching."""
