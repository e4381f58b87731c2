//! A gRPC client for Flyball's API server.
