"""Convolutions after a ReLU, which pass over the inputs that are zero. About half are."""
