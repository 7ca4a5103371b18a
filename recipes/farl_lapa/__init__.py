"""FaRL face parsing on LaPa."""
