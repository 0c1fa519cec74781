"""The sample RGB-D frame and the client of `tokag demo`."""
