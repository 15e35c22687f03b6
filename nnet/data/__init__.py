"""Training examples (egs): their format, and making, shuffling and merging them."""
