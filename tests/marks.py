"""Tests mark the line that a finding must name with a comment."""

import linecache


def source(site):
    return linecache.getline(site.file, site.line)


def blamed(finding):
    return "# culprit" in source(finding.culprit)
