"""Kaldi's file formats: extended filenames, token streams and tables."""
