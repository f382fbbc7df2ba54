"""The commands of `numbasht`."""
