"""From a network and a request to a `Program`: tracing, fusion and the memory plan."""
