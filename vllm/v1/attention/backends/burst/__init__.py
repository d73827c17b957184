"""Attention for token trees."""
