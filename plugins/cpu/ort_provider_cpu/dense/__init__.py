"""Products, convolutions, pooling, normalisation and attention: their lowerings and fusions."""
