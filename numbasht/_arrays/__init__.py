"""Other libraries' arrays: where their memory lies, and array code that serves them all."""
