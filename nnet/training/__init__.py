"""Objectives, natural gradient, the update rule, and the trainer that runs them."""
