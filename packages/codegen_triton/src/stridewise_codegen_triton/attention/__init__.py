"""Attention and its gradients. A program owns a tile of queries or of keys, and the other side streams past it."""
