//! Conditional commits and an ordered change feed.
