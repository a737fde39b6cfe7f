"""Plain data that says how a call runs: problems, hardware and plans."""
