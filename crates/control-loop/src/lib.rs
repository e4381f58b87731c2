//! The kit that Flyball's controllers are built from.
