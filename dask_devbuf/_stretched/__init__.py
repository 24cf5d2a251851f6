"""`StretchedBuffer`: a vector of which every worker holds a full copy and owns a range.

`buffer` is the client's handle, `replica` is one worker's copy, and `ranges` assigns the owners.
"""
