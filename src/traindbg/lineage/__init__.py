"""What many runs say together: finding, filtering, ranking and exporting them."""
