"""`RemoteGraph`: a graph on a server, used as if it were here."""
