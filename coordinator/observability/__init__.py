"""What operators see: metrics, request timelines, recent history and the bottleneck."""
