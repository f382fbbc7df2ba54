"""The stages of a transform on any backend. Each builds its tables on first use, and gives launches."""
