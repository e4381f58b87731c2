//! The shape of every kind, and what follows from it: strict decoding, patches, apply, protobuf and OpenAPI.
