"""Retrievers, which select candidate items for a user."""
