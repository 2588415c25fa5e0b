"""Data that is there (`Tensor`), data that is promised (`TensorAsync`), and the streams between the two."""
