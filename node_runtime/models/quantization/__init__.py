"""Weight formats. Each is a QuantMethod, and `schemes` tells from config.json which one a checkpoint has."""
