"""These modules work out the watermark of each join and aggregate: how far its event time has come."""
