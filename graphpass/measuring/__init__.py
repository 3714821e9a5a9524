"""What a model does with real data, and what it costs: rows, gates, times, memory and layers."""
