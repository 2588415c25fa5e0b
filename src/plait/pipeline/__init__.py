"""Software pipelines: the transform, and the verifier that checks its work."""
