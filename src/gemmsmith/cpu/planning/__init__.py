"""From a problem to steps: routing, blocking, costs, threads and encoding. It needs no hardware."""
