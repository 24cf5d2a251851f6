"""The devices that the pool can manage. Only this package imports rmm, cupy and cuda."""
