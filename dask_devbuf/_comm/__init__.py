"""Device data made ready to travel: buffers, parcels and their serializers."""
