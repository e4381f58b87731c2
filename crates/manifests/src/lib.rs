//! The client's side of working with objects of any kind, shared by the command line and the forecast.
//!
//! A [`Session`] is a connection with the cluster's [`Catalog`] of resources. A [`Manifest`] is one object from a
//! file, [`apply`] writes manifests, and [`diff`] compares two states of an object. Nothing here prints: warnings
//! are returned to the caller.

pub mod apply;
mod catalog;
pub mod diff;
mod manifest;
mod session;

pub use self::{
    catalog::{Catalog, Targets},
    manifest::Manifest,
    session::Session,
};
