"""Row programs: tracing, monoids, derivatives and stages."""
