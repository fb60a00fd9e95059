"""The operators: their schemas, and how each call reaches autograd and the tracers."""
