"""The stages of a transform as bound launches, with the tables and workspace that they need."""
