"""What derives from the ABI's header: its hashes, its lock, and the records in providers."""
