"""One file for each group of routes. They read a request, call a lower layer, and return its answer."""
