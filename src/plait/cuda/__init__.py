"""The CUDA back end: from what each thread does to CUDA C++. It needs no CUDA package and no GPU."""
