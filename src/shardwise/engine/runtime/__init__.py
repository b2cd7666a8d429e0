"""The running pass: which units are unsharded, and how their gradients get back to the shards."""
