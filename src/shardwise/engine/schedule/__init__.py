"""Keeping the collectives of all ranks in one order."""
