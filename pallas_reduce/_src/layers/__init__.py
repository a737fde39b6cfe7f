"""Norm layers for neural network libraries. Each subclasses the original."""
