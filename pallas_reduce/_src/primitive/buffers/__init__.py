"""What a call learns from the whole program about its buffers."""
