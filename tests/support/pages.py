"""The text of a report's first screen."""

import html
import re


def read_first_screen(report_path):
    page = report_path.read_text()
    opening = page[page.index('<section class="opening') :].partition("</section>")[0]
    return " ".join(html.unescape(re.sub(r"<[^>]+>", "", opening)).split())


def read_gauge_end(report_path):
    """Return where the first gauge's bar ends, from 0 to 1."""
    left, width = re.search(r'class="range" style="left: ([\d.]+)%; width: ([\d.]+)%', report_path.read_text()).groups()
    return (float(left) + float(width)) / 100
