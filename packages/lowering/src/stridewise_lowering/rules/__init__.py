"""Importing this package registers every rule."""
