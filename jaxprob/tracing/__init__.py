"""Traces of users' functions, and what can be read off them."""
