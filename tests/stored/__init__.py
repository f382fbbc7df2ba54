"""What users stored with each release must load in every later one. Add files here; never change them."""
