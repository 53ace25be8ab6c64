"""Plain autograd on the module, which defines every gradient."""
