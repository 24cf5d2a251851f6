"""Serialization of device data: communication buffers, parcels and their Dask serializers."""
