"""Works out how far event time has come at each join and aggregate, from what feeds it."""
