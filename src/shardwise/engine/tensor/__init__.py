"""Parameters and gradients between passes: sharded tensors that act as the full ones."""
