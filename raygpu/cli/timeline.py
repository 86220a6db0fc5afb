"""Programs written for 0.1.0 import the timeline from here."""

from raygpu._views.parts import all_findings, duration, heading, outcome
from raygpu._views.timeline import page

__all__ = ["all_findings", "duration", "heading", "outcome", "page"]
