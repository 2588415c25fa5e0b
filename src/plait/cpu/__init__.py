"""The CPU back end: from the loop IR to machine code, through LLVM."""
