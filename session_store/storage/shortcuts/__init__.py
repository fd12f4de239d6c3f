"""Quick ways for the commonest writes. Each writes nothing unless all is ordinary, and a transaction then decides."""
