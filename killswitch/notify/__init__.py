"""Telling people: Slack, PagerDuty and webhooks. Nothing here raises, or outlasts its patience."""

from killswitch.notify.sending import PATIENCE, remark, send

__all__ = ["PATIENCE", "remark", "send"]
