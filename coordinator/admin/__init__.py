"""The services and routes by which operators run the cluster."""
