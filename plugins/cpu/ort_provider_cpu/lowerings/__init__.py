"""How each operator becomes native steps. Every module here is imported; see `plan.lowering`."""
