"""Moves results between workers. A first direct transfer of a 1 MiB array goes like this::

    receiver: {"op": "get_data", "serializers": [..., "devbuf-backend-cuda", "devbuf-direct"]}
    sender:   {"status": "offer", "frames": [(1048576, "device")], "ask": True}
    receiver: "devbuf-prove"  (True on later transfers, and False if its pool has no room)
    sender:   {"status": "OK", "data": {key: parcel}, "devbuf-prove": (checksum, gpu)}
    receiver: "OK"

`receive` and `send` are the two sides, and `wire` has the terms that they share.
"""
