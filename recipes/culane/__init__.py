"""RESA and SCNN lane detection on CULane."""
