"""Queries and updates, one module for each entity. Every function takes the open `Transaction` first."""
