"""What every route shares: access, limits, request bodies, errors and streaming."""
