"""From a file to a film's pixels: decoding, the lungs, the frontal check, copies and the cache."""
