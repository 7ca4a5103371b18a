"""Hybrid Task Cascade on COCO."""
