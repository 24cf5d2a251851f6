"""The graph of `rechunk`, as a pure function of the chunks and of a few facts about the cluster."""
