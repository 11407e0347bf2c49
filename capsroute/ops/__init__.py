"""The operations, one in each file, and what they share: options, backends and autograd."""
