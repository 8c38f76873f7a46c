"""Pools, and convolutions with too few filters in a group to fill a product's vectors."""
