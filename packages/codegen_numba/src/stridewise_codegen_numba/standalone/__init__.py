"""Code for an exported model: kernels and their threads, linked into one image that needs only the C library."""
