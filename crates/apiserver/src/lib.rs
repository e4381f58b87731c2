//! Flyball's API server.
