"""Decisions about trees and rates. Pure: no clock, socket or disk."""
