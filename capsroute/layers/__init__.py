"""The layers of a capsule network, and its loss."""
