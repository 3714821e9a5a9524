"""TPU clusters, topologies and device assignments."""
