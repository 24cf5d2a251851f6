"""`rechunk`: its arguments, and a graph that depends only on the chunks and the cluster."""
