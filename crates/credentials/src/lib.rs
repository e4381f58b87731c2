//! The formats of credentials, for the API server that issues them and the clients that use them.

pub mod files;
pub mod join_token;
pub mod kubeconfig;
