"""Weight formats. Each is a QuantMethod. `schemes` reads their configurations, and `saved` their files."""
