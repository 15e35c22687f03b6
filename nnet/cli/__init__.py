"""The programs: one module each, with a click command called `command`."""
