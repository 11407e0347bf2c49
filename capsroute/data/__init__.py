"""Data sets and pictures: where they come from, their formats, and their augmentation."""
