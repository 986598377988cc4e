"""A small fleet in a temp folder, and a tour of the four levels on it."""
