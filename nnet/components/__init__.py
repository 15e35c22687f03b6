"""The layers of a network, one family a file: declared fields, and the mathematics."""
