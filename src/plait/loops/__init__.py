"""The loop IR: expressions, statements, their printer and verifier, and the passes over them."""
