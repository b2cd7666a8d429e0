"""Save, load and export, and read pretrained weights. The public names are in `shardwise` itself."""
