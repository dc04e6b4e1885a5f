"""`make demo`: a small classifier, two providers that share it, and a third that is refused."""
