"""A vector of which every worker holds a full copy and owns a part."""
