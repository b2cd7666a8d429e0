"""Moving bytes between ranks. Nothing here knows about modules, parameters or autograd."""
