"""Turning a plain model into a sharded one."""
