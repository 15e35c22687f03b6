"""Kaldi's nnet3 networks, compiled for CPUs and GPUs."""
