"""What is wrong, and what to try first: probes gather evidence, and pure rules turn it into findings."""
