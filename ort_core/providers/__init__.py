"""From entry points to working providers: discover, check the ABI, load, choose."""
