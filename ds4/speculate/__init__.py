"""Drafters, draft trees and the cost gate."""
