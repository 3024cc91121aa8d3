"""Each kind of input file as a stream of rows. A bad row carries its problem, and only a bad file raises."""
