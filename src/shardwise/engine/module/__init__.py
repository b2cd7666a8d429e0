"""What the engine adds to modules, and what it checks around them."""
