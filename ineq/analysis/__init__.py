"""From the structure of a graph to a `Plan`. Nothing here reads a tensor."""
