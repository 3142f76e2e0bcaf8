"""Models from the public Paddle suites, unchanged, with small configurations and random weights."""

SUITES = ("vision", "nlp", "formers", "clas", "seg", "det", "science")
